// LayerNorm and RMSNorm. See norm.h for the layout.

#include "kernels/norm.h"

namespace te {
namespace {

constexpr int kHeld = 4;
constexpr int64_t kBytesAhead = 4 << 20;  // about what a card's memory has in flight

template <class T>
struct Affine {
  const T *gamma, *beta;
  float gamma_offset;

  template <int N>
  struct Columns {
    Pack<T, N> gamma, beta;
    float gamma_offset;

    TE_DEVICE Pack<T, N> apply(const Pack<T, N>& x, float mean, float rstd) const {
      Floats<N> y;
#pragma unroll
      for (int j = 0; j < N; ++j) {
        y[j] = fmaf((x[j] - mean) * rstd, gamma[j] + gamma_offset, beta[j]);
      }
      return Pack<T, N>::rounded(y);
    }
  };

  template <int N, class Index>
  TE_DEVICE Columns<N> load(Index column, Index n) const {
    using P = Pack<T, N>;
    return {P::load(gamma, column, n), beta ? P::load(beta, column, n) : P{}, gamma_offset};
  }
};

template <class T>
struct Params {
  const T *x, *residual;
  T *total, *out;
  Affine<T> affine;
  float *mean, *rstd, *amax;
  int64_t m;
  int n;
  float eps;
  TeamShape shape;
  bool backwards;
  int ahead;  // rows to the one that is prefetched, or 0
};

// Writes the statistics, and `total` and `out` where they are given. Else it may raise `amax`.
template <class T, Rows kRows>
TE_KERNEL(kLargestTeam, 2)
void norm_forward_kernel(TE_PARAMS Params<T> p) {
  using P = Pack<T>;
  using Row = RowAccess<T, kRows>;
  __shared__ float waves[3][1][kMostWaves];
  const Member<T> me(p.shape, p.backwards);
  const int n = me.team < p.m ? p.n : 0;  // a team with no row still meets the barriers
  const int64_t start = me.team * p.n;
  const int first = Row::first_column(me, p.x + start), rest = first + kHeld * me.step();

  P held[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) held[i] = Row::load(p.x + start, first + i * me.step(), n);
  if (kRows != Rows::kHeld && p.ahead && me.team + p.ahead < p.m) {
    const T* later = p.x + (me.team + p.ahead) * p.n;
#pragma unroll 1
    for (int column = me.lane * P::kSize; column < n; column += me.step()) prefetch(later + column);
  }

  if (p.residual) {
    P residual[kHeld];  // all before the first store, which might otherwise have changed them
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      residual[i] = Row::load(p.residual + start, first + i * me.step(), n);
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      held[i] = add(held[i], residual[i]);
      Row::store(held[i], p.total + start, first + i * me.step(), n);
    }
    Row::for_the_rest(me, rest, n, [&](int column) {
      const P x = Row::load(p.x + start, column, n);
      Row::store(add(x, Row::load(p.residual + start, column, n)), p.total + start, column, n);
    });
  }
  const T* const row = (p.residual ? p.total : p.x) + start;
  const auto for_each_pack = [&](auto function) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) function(held[i], first + i * me.step());
    Row::for_the_rest(me, rest, n,
                      [&](int column) { function(Row::load(row, column, n), column); });
  };
  const auto is_inside = [&](int column) { return column >= 0 && column + P::kSize <= n; };

  float mean[1] = {0}, squares[1] = {0};
  if (p.mean) {
    for_each_pack([&](const P& x, int) {
#pragma unroll
      for (int j = 0; j < P::kSize; ++j) mean[0] += x[j];
    });
    reduce_team(mean, me.lanes, waves[0], Sum{});
    mean[0] /= p.n;
  }
  for_each_pack([&](const P& x, int column) {
    const auto add_if = [&](auto inside) {
#pragma unroll
      for (int j = 0; j < P::kSize; ++j) {
        if (inside(column + j)) squares[0] += (x[j] - mean[0]) * (x[j] - mean[0]);
      }
    };
    if (TE_LIKELY(is_inside(column))) return add_if([](int) { return true; });
    if constexpr (kRows == Rows::kAny) add_if([&](int at) { return at >= 0 && at < n; });
  });
  reduce_team(squares, me.lanes, waves[1], Sum{});
  const float rstd = 1 / sqrtf(squares[0] / p.n + p.eps);

  if (n && me.lane == 0) {
    if (p.mean) p.mean[me.team] = mean[0];
    p.rstd[me.team] = rstd;
  }
  if (!p.out && !p.amax) return;
  uint32_t largest = 0;
  for_each_pack([&](const P& x, int column) {
    if (kRows != Rows::kAny && !is_inside(column)) return;
    const auto& [gamma, beta, offset] = p.affine;
    const typename Affine<T>::template Columns<P::kSize> affine{
        Row::load(gamma, column, n), beta ? Row::load(beta, column, n) : P{}, offset};
    P y = affine.apply(x, mean[0], rstd);
    if (p.out) return Row::store(y, p.out + start, column, n);
    if (!TE_LIKELY(is_inside(column))) y.keep(P::clamp(-column), P::clamp(n - column));
    largest = Magnitudes<T>::raise(largest, y);
  });
  if (p.out) return;
  float amax[1] = {Magnitudes<T>::value(largest)};
  reduce_team(amax, me.lanes * p.shape.per_block, waves[2], Amax{});
  if (threadIdx.x == 0) atomic_max(reinterpret_cast<uint32_t*>(p.amax), bits_of(amax[0]));
}

// The normalized values, from statistics that are already there. A transposed or block-scaled
// result needs 128 rows at once, which is more than a block can hold at full width.
template <class T>
struct Normalize : ProducerOf<T> {
  const T* x;
  Affine<T> affine;
  const float *mean, *rstd;

  TE_DEVICE void fill(const Place& at, const Extent& extent, Patch<T>& patch) const {
    extent.of(x).load(at.row, at.column, patch);
    const auto columns = affine.template load<kPatch>(at.column, extent.n);
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      const int64_t row = at.row + i;
      const bool inside = row < extent.m;
      patch[i] = columns.apply(patch[i], inside && mean ? mean[row] : 0, inside ? rstd[row] : 0);
    }
  }
};

template <class T>
void normalize(const NormForward& a, const Queue& queue) {
  const Affine<T> affine{a.gamma.as<T>(), a.beta.as<T>(), a.zero_centered ? 1.f : 0.f};
  const TeamShape shape = TeamShape::of<T>(a.x, a.n, kHeld);
  // A row that is not all held has a block to itself, and few blocks leave the memory idle between.
  const bool wide = a.n > kHeld * kLargestTeam * Pack<T>::kSize;
  const int ahead = wide && a.out ? ceil_div(kBytesAhead, a.n * sizeof(T)) : 0;
  const bool backwards = !a.out;  // against the pass that follows
  // The rows are at hand, which saves current scaling a pass.
  float* const amax = !a.out && a.scaling == Scaling::kCurrent ? a.amax.as<float>() : nullptr;
  if (amax) zero_async(amax, sizeof(float), queue);
  const Params<T> p{a.x.as<T>(),
                    a.residual.as<T>(),
                    a.total.as<T>(),
                    a.out.as<T>(),
                    affine,
                    a.mean.as<float>(),
                    a.rstd.as<float>(),
                    amax,
                    a.m,
                    int(a.n),
                    a.eps,
                    shape,
                    backwards,
                    ahead};
  const Rows rows =
      kind_of_rows<T>(a.n, kHeld, {&a.x, &a.residual, &a.total, &a.gamma, &a.beta, &a.out});
  const auto kernel = rows == Rows::kHeld ? norm_forward_kernel<T, Rows::kHeld>
                                          : norm_forward_kernel<T, Rows::kAny>;
  run(kernel, ceil_div(a.m, shape.per_block), shape.threads(), queue, p);
  if (a.out) return quantize_out(a, queue);
  drain(Normalize<T>{{}, a.total ? p.total : p.x, affine, p.mean, p.rstd}, a, queue, bool(amax));
}

}  // namespace

void launch(const NormForward& a, const Queue& queue) {
  check_norm_width(a.n);
  TE_REQUIRE(bool(a.residual) == bool(a.total), "residual goes with total");
  checked_params(a);
  with_type(a.dtype, [&](auto type) { normalize<decltype(type)>(a, queue); });
}

}  // namespace te
