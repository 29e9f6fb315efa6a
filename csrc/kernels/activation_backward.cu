#include "kernels/activation.h"

namespace te {
namespace {

template <class T>
struct Gradient {
  const T *dy, *x;
  int64_t width;  // of dy
  ActivationFunction f;

  // Calls `emit(i, da, db, y)` for each row of the patch at this column of dy.
  template <int kRowsInFlight, int kRows = kPatch, class Emit>
  TE_DEVICE void compute(bool gated, int64_t row, int64_t column, const Extent& extent,
                         Emit emit) const {
#pragma unroll
    for (int top = 0; top < kRows; top += kRowsInFlight) {
      Row<T> g[kRowsInFlight], a[kRowsInFlight], b[kRowsInFlight] = {};
      Extent{extent.m, width}.of(dy).load(row + top, column, g);
      Matrix<const T>{x, extent.m, width, extent.n}.load(row + top, column, a);
      if (gated) Matrix<const T>{x + width, extent.m, width, extent.n}.load(row + top, column, b);
      f.choose([&](auto function) {
#pragma unroll
        for (int i = 0; i < kRowsInFlight; ++i) {
          Floats<kPatch> da, db, value;
#pragma unroll
          for (int j = 0; j < kPatch; ++j) {
            const Activated y = function(a[i][j], b[i][j]);
            da[j] = g[i][j] * y.slope * y.factor, db[j] = g[i][j] * y.factor_gradient;
            value[j] = y.value * y.factor;
          }
          emit(top + i, Row<T>::rounded(da), Row<T>::rounded(db), Row<T>::rounded(value));
        }
      });
    }
  }
};

// For a gate whose halves are whole tiles: one read of the inputs gives a tile of each.
template <class T>
struct BothHalves : ProducerOf<T, 2, 2> {
  Gradient<T> gradient;

  TE_DEVICE void fill(const Place& at, const Extent& extent, Patch<T>& a, Patch<T>& b) const {
    const auto keep = [&](int i, const Row<T>& da, const Row<T>& db, const Row<T>&) {
      a[i] = da, b[i] = db;
    };
    gradient.template compute<4>(true, at.row, at.column, extent, keep);
  }
};

// For the rest. A patch that straddles a gate's middle takes its values from both halves.
template <class T>
struct EitherHalf : ProducerOf<T, 2> {
  Gradient<T> gradient;

  TE_DEVICE void fill(const Place& at, const Extent& extent, Patch<T>& patch) const {
    const bool gated = gradient.f.gated;
    const int64_t width = gradient.width;
    for (Row<T>& row : patch) row = {};
    const int first = gated && at.column >= width, last = gated && at.column + kPatch > width;
#pragma unroll 1
    for (int half = first; half <= last; ++half) {
      const int64_t column = at.column - half * width;
      Row<T> mask;
      for (uint32_t& word : mask.words) word = ~0u;
      mask.keep(Row<T>::clamp(-column), Row<T>::clamp(width - column));
      const auto merge = [&](int i, const Row<T>& da, const Row<T>& db, const Row<T>&) {
#pragma unroll
        for (int w = 0; w < Row<T>::kWords; ++w) {
          patch[i].words[w] |= (half ? db.words[w] : da.words[w]) & mask.words[w];
        }
      };
      gradient.template compute<8 / sizeof(T)>(gated, TE_AFRESH(at.row), column, extent, merge);
    }
  }
};

template <class T>
struct PlainParams {
  Gradient<T> gradient;
  Extent extent;
  T* out;
};

// As BothHalves, where only `out` is wanted. That needs no tiles, and whole rows stream faster.
template <class T>
TE_KERNEL(kTileThreads, 6)
void plain_gate_kernel(TE_PARAMS PlainParams<T> p) {
  const unsigned across = p.gradient.width / kPatch,
                 place = blockIdx.x * kTileThreads + threadIdx.x;
  const int64_t row = place / across, column = place % across * kPatch, n = p.extent.n;
  if (row >= p.extent.m) return;
  const auto store = [&](int, const Row<T>& da, const Row<T>& db, const Row<T>&) {
    da.store(p.out + row * n, column, n);
    db.store(p.out + row * n, p.gradient.width + column, n);
  };
  p.gradient.template compute<1, 1>(true, row, column, p.extent, store);
}

struct RemakeParams {
  Gradient<Bfloat> gradient;
  SinkParams sinks[2];  // of the gradient, and of the forward result
};

// As BothHalves, with a third tile from the same read: that of the forward result.
TE_KERNEL(kTileThreads, 2)
void remake_kernel(TE_PARAMS RemakeParams p) {
  __shared__ sink_detail::Shared shared;
  const unsigned across = p.gradient.width / kTile, tile = block_number(p.sinks[0].backwards);
  const unsigned y = tile / across, x = tile % across;
  const Place at(y, x);
  Patch<Bfloat> patch, second, third;
  const auto keep = [&](int i, const auto& da, const auto& db, const auto& value) {
    patch[i] = da, second[i] = db, third[i] = value;
  };
  p.gradient.compute<4>(true, at.row, at.column, p.sinks[0].extent, keep);
#pragma unroll 1
  for (unsigned part = 0; part < 3; ++part) {
    sink_detail::drain_patch<Bfloat>(patch, Place(y, x + part % 2 * across),
                                     TE_AFRESH_ARGUMENT(p.sinks[part / 2]), shared);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kPatch; ++i) patch[i] = second[i], second[i] = third[i];
  }
}

template <class T, class Op>
Gradient<T> gradient_of(const Op& a) {
  Gradient<T> gradient{static_cast<const T*>(a.dy.data), static_cast<const T*>(a.x.data),
                       a.dy_width, ActivationFunction::of(a)};
  // With no rows the pointers may be null, and a gate's second half would step back from them.
  if (a.m == 0) gradient.f.gated = false;
  return gradient;
}

template <class Op>
bool halves_are_whole_tiles(const Op& a) {
  TE_REQUIRE(a.n == a.dy_width * (a.gated ? 2 : 1), "x has width ", a.n, ", expected ",
             a.gated ? "twice " : "", "the width of dy, ", a.dy_width);
  return a.gated && a.n > 0 && a.dy_width % kTile == 0;
}

template <class Op>
void differentiate(const Op& a, const Queue& queue) {
  const bool whole = halves_are_whole_tiles(a);
  with_type(a.dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (sizeof(T) == 2) {  // two patches of floats would not fit in registers
      if (whole && a.out && a.scaling == Scaling::kNone && !a.amax && !a.partial_sums) {
        const SinkParams sink = checked_params(a);
        const PlainParams<T> p{gradient_of<T>(a), sink.extent, static_cast<T*>(sink.out)};
        const int64_t blocks = ceil_div(a.m * a.dy_width / kPatch, kTileThreads);
        return run(plain_gate_kernel<T>, blocks, kTileThreads, queue, p);
      }
      if (whole) return drain(BothHalves<T>{{}, gradient_of<T>(a)}, a, queue);
    }
    drain(EitherHalf<T>{{}, gradient_of<T>(a)}, a, queue);
  });
}

Sink sink_of_result(const ActivationRemake& a) {
  Sink y;
  y.dtype = a.dtype, y.m = a.m, y.n = a.dy_width, y.m_padded = a.y_rows, y.n_padded = a.y_columns;
  y.data_t = a.y_data_t, y.scale_inv = a.y_scale_inv, y.scale_inv_t = a.y_scale_inv_t;
  y.scale = a.y_scale, y.amax = a.y_amax, y.scaling = a.y_scaling, y.format = a.y_format;
  y.power_of_two = a.y_power_of_two, y.epsilon = a.y_epsilon;
  return y;
}

}  // namespace

void launch(const ActivationBackward& a, const Queue& queue) { differentiate(a, queue); }

void launch(const ActivationRemake& a, const Queue& queue) {
  const Sink y = sink_of_result(a);
  RemakeParams p{gradient_of<Bfloat>(a), {checked_params(a), checked_params(y)}};
  const bool measures = a.scaling == Scaling::kCurrent;
  if (!halves_are_whole_tiles(a) || a.dtype != DType::kBfloat16 ||
      measures != (y.scaling == Scaling::kCurrent)) {
    differentiate(a, queue);
    return activate(a.x, ActivationFunction::of(a), y, queue);
  }
  const int64_t tiles = p.sinks[1].tiles();
  if (measures) {
    for (const SinkParams& sink : p.sinks) zero_async(sink.amax, sizeof(float), queue);
    run(remake_kernel, tiles, kTileThreads, queue,
        {p.gradient, {measuring_pass(p.sinks[0]), measuring_pass(p.sinks[1])}});
  }
  run(remake_kernel, tiles, kTileThreads, queue, p);
  finish_column_sum(a, queue);
}

}  // namespace te
