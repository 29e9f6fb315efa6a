// The gradients of LayerNorm and RMSNorm. See norm.h for the layout.
//
// Team t takes rows t, t + teams, ... and sums their dgamma and dbeta, in registers for the packs
// that it holds. If `teams` is a multiple of 8, all its rows have one alignment. It starts from the
// last, where the kernel before ended: see block_number.

#include "kernels/norm.h"

namespace te {
namespace {

template <class T>
struct Params {
  const T *dy, *x, *residual, *gamma;
  const float *mean, *rstd;
  T* dx;
  float* team_sums;
  int64_t m, teams, last_top;
  int n;
  float gamma_offset;
  TeamShape shape;
};

// A thread's share of dgamma, and of dbeta for LayerNorm, for one pack of columns.
template <int N, bool kCentered>
struct ParameterSums {
  static constexpr int kSums = 1 + kCentered;
  Floats<N> sums[kSums];

  template <class T>
  TE_DEVICE void store(const Params<T>& p, int64_t team, int column, int n) const {
#pragma unroll
    for (int k = 0; k < kSums; ++k) {
      Pack<float, N>::rounded(sums[k]).store(p.team_sums + (k * p.teams + team) * p.n, column, n);
    }
  }

  template <class T>
  TE_DEVICE void load(const Params<T>& p, int64_t team, int column, int n) {
#pragma unroll
    for (int k = 0; k < kSums; ++k) {
      const auto pack = Pack<float, N>::load(p.team_sums + (k * p.teams + team) * p.n, column, n);
#pragma unroll
      for (int j = 0; j < N; ++j) sums[k][j] = pack[j];
    }
  }
};

// If every row is made of whole, aligned packs, an access needs no branch. Loads then go out
// together, and not one after the other.
template <class T, bool kWhole>
struct RowsOf {
  TE_DEVICE static Pack<T> load(const T* row, int column, int n) {
    if constexpr (kWhole) return column < n ? Pack<T>::load_whole(row + column) : Pack<T>{};
    return Pack<T>::load(row, column, n);
  }

  TE_DEVICE static void store(const Pack<T>& pack, T* row, int column, int n) {
    if constexpr (!kWhole) return pack.store(row, column, n);
    if (column < n) pack.store_whole(row + column);
  }
};

// LayerNorm has twice the sums to keep.
constexpr int packs_held(bool centered) { return centered ? 2 : 4; }

template <class T, bool kCentered, bool kWhole, int kHeld = packs_held(kCentered)>
TE_KERNEL(kLargestTeam, 1)
void norm_backward_kernel(TE_PARAMS Params<T> p) {
  using P = Pack<T>;
  using Rows = RowsOf<T, kWhole>;
  using Sums = ParameterSums<P::kSize, kCentered>;
  __shared__ float waves[2][Sums::kSums][kMostWaves];  // rows take turns, which saves a barrier
  const Member<T> me(p.shape);
  const int team_n = me.team < p.teams ? p.n : 0;
  const int first = kWhole ? me.lane * P::kSize : me.first_column(p.x + me.team * p.n);
  const int rest = first + kHeld * me.step();

  Sums held_sums[kHeld] = {};
  for (int column = rest; column < team_n; column += me.step()) {
    Sums{}.store(p, me.team, column, team_n);
  }

  int turn = 0;
#pragma unroll 1
  for (int64_t top = p.last_top; top >= 0; top -= p.teams, turn ^= 1) {
    const int64_t row = top + me.team, start = row * p.n;
    const int n = row < p.m ? team_n : 0;  // a team with no row still meets the barriers
    P held_dy[kHeld], held_x[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      held_dy[i] = Rows::load(p.dy + start, first + i * me.step(), n);
      held_x[i] = Rows::load(p.x + start, first + i * me.step(), n);
    }
    // While this row is reduced and written, the memory can fetch the next.
    const int ahead = first < 0 ? first + me.step() : first;
#pragma unroll 1
    for (int column = ahead; column < team_n && top > 0; column += me.step()) {
      prefetch(p.dy + start - p.teams * p.n + column);
      prefetch(p.x + start - p.teams * p.n + column);
    }
#pragma unroll 1
    for (int column = ahead; column < n && p.residual; column += me.step()) {
      prefetch(p.residual + start + column);  // which is not read until the sums are made
    }
    const float mean = kCentered && n ? p.mean[row] : 0, rstd = n ? p.rstd[row] : 0;

    // The means of g * x_hat and of g, for g = dy * gamma. Outside the row dy reads as zero.
    float means[Sums::kSums] = {};
    const auto accumulate = [&](const P& dy, const P& x, int column, Sums& parameters) {
      const P gamma = Rows::load(p.gamma, column, n);
#pragma unroll
      for (int j = 0; j < P::kSize; ++j) {
        const float x_hat = (x[j] - mean) * rstd, g = dy[j] * (gamma[j] + p.gamma_offset);
        means[0] += g * x_hat, parameters.sums[0][j] += dy[j] * x_hat;
        if constexpr (kCentered) means[1] += g, parameters.sums[1][j] += dy[j];
      }
    };
#pragma unroll 1
    for (int column = rest; column < n; column += me.step()) {
      Sums sums;
      sums.load(p, me.team, column, n);
      accumulate(Rows::load(p.dy + start, column, n), Rows::load(p.x + start, column, n), column,
                 sums);
      sums.store(p, me.team, column, n);
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      accumulate(held_dy[i], held_x[i], first + i * me.step(), held_sums[i]);
    }
    P held_residual[kHeld] = {};
    if (p.residual) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        held_residual[i] = Rows::load(p.residual + start, first + i * me.step(), n);
      }
    }
    reduce_team(means, me.lanes, waves[turn], Sum{});
    for (float& sum : means) sum /= p.n;

    const auto write = [&](const P& dy, const P& x, const P& residual, int column) {
      const P gamma = Rows::load(p.gamma, column, n);
      Floats<P::kSize> dx;
#pragma unroll
      for (int j = 0; j < P::kSize; ++j) {
        float g = dy[j] * (gamma[j] + p.gamma_offset) - (x[j] - mean) * rstd * means[0];
        if constexpr (kCentered) g -= means[1];
        dx[j] = fmaf(g, rstd, 0);  // a plain product would be fused with the sum below
      }
      const P own = P::rounded(dx);
      Rows::store(p.residual ? add(own, residual) : own, p.dx + start, column, n);
    };
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      write(held_dy[i], held_x[i], held_residual[i], first + i * me.step());
    }
#pragma unroll 1
    for (int column = rest; column < n; column += me.step()) {
      const P residual = p.residual ? Rows::load(p.residual + start, column, n) : P{};
      write(Rows::load(p.dy + start, column, n), Rows::load(p.x + start, column, n), residual,
            column);
    }
  }
#pragma unroll
  for (int i = 0; i < kHeld; ++i) held_sums[i].store(p, me.team, first + i * me.step(), team_n);
}

template <class T, bool kCentered>
auto kernel_for(const NormBackward& a) {
  uintptr_t bits = a.n * sizeof(T);
  for (const Tensor* each : {&a.dy, &a.x, &a.residual, &a.gamma, &a.out}) {
    bits |= reinterpret_cast<uintptr_t>(each->data);
  }
  return bits % 16 ? norm_backward_kernel<T, kCentered, false>
                   : norm_backward_kernel<T, kCentered, true>;
}

template <class T>
void differentiate(const NormBackward& a, const Queue& queue) {
  const TeamShape shape = TeamShape::of<T>(a.x, a.n, packs_held(bool(a.mean)));
  const Params<T> p{a.dy.as<T>(),
                    a.x.as<T>(),
                    a.residual.as<T>(),
                    a.gamma.as<T>(),
                    a.mean.as<float>(),
                    a.rstd.as<float>(),
                    a.out.as<T>(),
                    a.team_sums.as<float>(),
                    a.m,
                    a.teams,
                    (ceil_div(a.m, a.teams) - 1) * a.teams,
                    int(a.n),
                    a.zero_centered ? 1.f : 0.f,
                    shape};
  const auto kernel = a.mean ? kernel_for<T, true>(a) : kernel_for<T, false>(a);
  run(kernel, ceil_div(a.teams, shape.per_block), shape.threads(), queue, p);
  sum_columns(p.team_sums, a.teams, a.dgamma, queue);
  if (a.dbeta) sum_columns(p.team_sums + a.teams * a.n, a.teams, a.dbeta, queue);
}

}  // namespace

void launch(const NormBackward& a, const Queue& queue) {
  check_norm_width(a.n);
  TE_REQUIRE(a.out, "out is required");
  TE_REQUIRE(bool(a.mean) == bool(a.dbeta), "mean goes with dbeta");
  TE_REQUIRE(a.sums == (a.dbeta ? 2 : 1) && a.teams > 0, "team_sums has shape ",
             a.team_sums.shape_text(), ", expected [", a.dbeta ? 2 : 1, ", 1 or more, ", a.n, "]");
  checked_params(a);
  with_type(a.dtype, [&](auto type) { differentiate<decltype(type)>(a, queue); });
  quantize_out(a, queue);
}

}  // namespace te
