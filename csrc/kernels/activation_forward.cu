#include "kernels/activation.h"

namespace te {
namespace {

template <class T>
struct Activate : ProducerOf<T> {
  static constexpr int kRowsInFlight = 4;
  const T* x;
  int64_t x_width;
  ActivationFunction f;

  TE_DEVICE void fill(const Place& at, const Extent& extent, Patch<T>& patch) const {
#pragma unroll
    for (int top = 0; top < kPatch; top += kRowsInFlight) {
      Row<T> a[kRowsInFlight], b[kRowsInFlight] = {};
      Matrix<const T>{x, extent.m, extent.n, x_width}.load(at.row + top, at.column, a);
      if (f.gated) {
        Matrix<const T>{x + extent.n, extent.m, extent.n, x_width}.load(at.row + top, at.column, b);
      }
      f.choose([&](auto function) {
#pragma unroll
        for (int i = 0; i < kRowsInFlight; ++i) {
          Floats<kPatch> y;
#pragma unroll
          for (int j = 0; j < kPatch; ++j) {
            const Activated each = function(a[i][j], b[i][j]);
            y[j] = each.value * each.factor;
          }
          patch[top + i] = Row<T>::rounded(y);
        }
      });
    }
  }
};

}  // namespace

void activate(const Tensor& x, const ActivationFunction& f, const Sink& sink, const Queue& queue) {
  with_type(sink.dtype, [&](auto type) {
    using T = decltype(type);
    drain(Activate<T>{{}, x.as<T>(), sink.n * (f.gated ? 2 : 1), f}, sink, queue);
  });
}

void launch(const ActivationForward& a, const Queue& queue) {
  TE_REQUIRE(!a.gated || a.x_width % 2 == 0, "x has the odd width ", a.x_width,
             ", but a gated activation splits it in two");
  activate(a.x, ActivationFunction::of(a), a, queue);
}

}  // namespace te
