// The scaled softmax of attention scores: plain, masked or causal. See norm.h for the layout.

#include "kernels/norm.h"

namespace te {
namespace {

constexpr int kHeld = 4;

struct Max {
  static constexpr float kNeutral = -INFINITY;
  // This skips a NaN, which reaches the whole row through the sum.
  TE_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

// A thread's packs in a row of `n` values: what `decode` makes of what `load` gives for a column.
// They are two steps so that all the loads are under way before the first is waited for.
template <class T, class Load, class Decode>
struct Share {
  const Load load;
  const Decode decode;
  const int first, step, n;
  decltype(decode(load(0), 0)) held[kHeld];

  TE_DEVICE Share(const Member<T>& me, const T* row, int n, Load load, Decode decode)
      : load(load), decode(decode), first(me.first_column(row)), step(me.step()), n(n) {
    decltype(load(0)) loaded[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) loaded[i] = load(first + i * step);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held[i] = decode(loaded[i], first + i * step);
  }

  template <class Function>
  TE_DEVICE void for_each(Function function) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) function(held[i], first + i * step);
#pragma unroll 1
    for (int column = first + kHeld * step; column < n; column += step) {
      function(decode(load(column), column), column);
    }
  }
};

template <class T>
struct Forward {
  const T* x;
  T* out;
  const uint8_t* mask;
  int64_t batch_stride, head_stride, query_stride;  // of the mask
  int64_t rows, lead;                               // query i sees the keys below i + lead
  unsigned heads, queries;
  int keys;
  float scale;
  TeamShape shape;
};

// The values from `column` on, in a row whose keys are hidden from `end` on.
template <class T, int N = Pack<T>::kSize>
struct Masked {
  Pack<T> x;
  Pack<uint8_t, N> hidden;

  TE_DEVICE static Masked load(const T* row, const uint8_t* mask, int column, int end) {
    Masked masked{};
    if (TE_AFRESH(column) >= end) return masked;
    masked.x = Pack<T>::load(row, column, end);
    if (mask) masked.hidden = Pack<uint8_t, N>::load(mask, column, end);
    return masked;
  }

  // With -inf for those that are hidden, or outside the row.
  TE_DEVICE Floats<N> scores(int column, int end, float scale) const {
    Floats<N> scores;
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const bool visible = unsigned(column + j) < unsigned(end) && !hidden.unit(j);
      scores[j] = visible ? x[j] * scale : -INFINITY;
    }
    return scores;
  }
};

template <class T>
TE_KERNEL(kLargestTeam, 2)
void softmax_forward_kernel(TE_PARAMS Forward<T> p) {
  using Scores = Floats<Pack<T>::kSize>;
  __shared__ float waves[2][1][kMostWaves];
  const Member<T> me(p.shape);
  const bool idle = me.team >= p.rows;  // a team with no row still meets the barriers
  const unsigned row = idle ? 0 : me.team, query = row % p.queries, matrix = row / p.queries;
  const int n = idle ? 0 : p.keys;
  const int64_t start = int64_t(row) * p.keys, reach = query + p.lead;
  const int visible = reach < 0 ? 0 : reach < n ? int(reach) : n;
  const uint8_t* mask = p.mask + matrix / p.heads * p.batch_stride +
                        matrix % p.heads * p.head_stride + query * p.query_stride;
  const auto load = [&](int column) { return Masked<T>::load(p.x + start, mask, column, visible); };
  const auto decode = [&](const Masked<T>& x, int column) {
    return x.scores(column, visible, p.scale);
  };
  const Share<T, decltype(load), decltype(decode)> share(me, p.x + start, n, load, decode);

  float top[1] = {-INFINITY}, sum[1] = {0};
  share.for_each([&](const Scores& scores, int) {
#pragma unroll
    for (int j = 0; j < Pack<T>::kSize; ++j) top[0] = Max{}(top[0], scores[j]);
  });
  reduce_team(top, me.lanes, waves[0], Max{});
  // In a row with nothing visible, -inf less -inf makes a NaN here that is never stored.
  share.for_each([&](const Scores& scores, int) {
#pragma unroll
    for (int j = 0; j < Pack<T>::kSize; ++j) sum[0] += fast_exp(scores[j] - top[0]);
  });
  reduce_team(sum, me.lanes, waves[1], Sum{});
  const float gain = 1 / sum[0];
  share.for_each([&](Scores y, int column) {
#pragma unroll
    for (int j = 0; j < Pack<T>::kSize; ++j) {
      y[j] = y[j] == -INFINITY ? 0 : fast_exp(y[j] - top[0]) * gain;
    }
    Pack<T>::rounded(y).store(p.out + start, column, n);
  });
}

template <class T>
struct Backward {
  const T *dy, *y;
  T* dx;
  int64_t m;
  int n;
  float scale;
  TeamShape shape;
};

template <class T>
TE_KERNEL(kLargestTeam, 2)
void softmax_backward_kernel(TE_PARAMS Backward<T> p) {
  using P = Pack<T>;
  struct Pair {
    P dy, y;
  };
  __shared__ float waves[1][kMostWaves];
  const Member<T> me(p.shape);
  const int n = me.team < p.m ? p.n : 0;
  const int64_t start = me.team * p.n;
  const auto load = [&](int column) {
    return Pair{P::load(p.dy + start, column, n), P::load(p.y + start, column, n)};
  };
  const auto as_is = [](const Pair& pair, int) { return pair; };
  const Share<T, decltype(load), decltype(as_is)> share(me, p.y + start, n, load, as_is);

  float mean[1] = {0};
  share.for_each([&](const Pair& pair, int) {
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) mean[0] += pair.dy[j] * pair.y[j];
  });
  reduce_team(mean, me.lanes, waves, Sum{});
  share.for_each([&](const Pair& pair, int column) {
    Floats<P::kSize> dx;
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) {
      dx[j] = pair.y[j] == 0 ? 0 : (pair.dy[j] - mean[0]) * pair.y[j] * p.scale;
    }
    P::rounded(dx).store(p.dx + start, column, n);
  });
}

// Zero where the mask is absent, or the same all along this dimension.
int64_t mask_stride(const SoftmaxForward& a, int dimension) {
  if (!a.mask || a.mask.shape[dimension] == 1) return 0;
  TE_REQUIRE(a.mask.shape[dimension] == a.x.shape[dimension], "mask has shape ",
             a.mask.shape_text(), ", expected one that broadcasts to ", a.x.shape_text());
  return a.mask.elements() ? a.mask.strides[dimension] : 0;
}

}  // namespace

void launch(const SoftmaxForward& a, const Queue& queue) {
  const int64_t strides[] = {mask_stride(a, 0), mask_stride(a, 1), mask_stride(a, 2)};
  if (a.x.elements() == 0) return;
  check_norm_width(a.keys);
  const int64_t rows = a.x.elements(3);
  const int64_t lead = !a.causal ? a.keys : a.bottom_right ? 1 + a.keys - a.queries : 1;
  with_type(a.dtype, [&](auto type) {
    using T = decltype(type);
    const TeamShape shape = TeamShape::of<T>(a.x, a.keys, kHeld);
    // `run` refuses 2^32 rows, so 32 bits will do for their count and its factors.
    const Forward<T> p{a.x.as<T>(),
                       a.out.as<T>(),
                       a.mask.as<uint8_t>(),
                       strides[0],
                       strides[1],
                       strides[2],
                       rows,
                       lead,
                       unsigned(a.heads),
                       unsigned(a.queries),
                       int(a.keys),
                       a.scale,
                       shape};
    run(softmax_forward_kernel<T>, ceil_div(rows, shape.per_block), shape.threads(), queue, p);
  });
}

void launch(const SoftmaxBackward& a, const Queue& queue) {
  if (a.y.elements() == 0) return;
  check_norm_width(a.n);
  with_type(a.dtype, [&](auto type) {
    using T = decltype(type);
    const TeamShape shape = TeamShape::of<T>(a.y, a.n, kHeld);
    const Backward<T> p{a.dy.as<T>(), a.y.as<T>(), a.dx.as<T>(), a.m, int(a.n), a.scale, shape};
    run(softmax_backward_kernel<T>, ceil_div(a.m, shape.per_block), shape.threads(), queue, p);
  });
}

}  // namespace te
