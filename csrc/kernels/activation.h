// The activation functions and their slopes. Comparisons are written so that NaN passes through.
#pragma once

#include "kernels/sink.h"

namespace te {

struct Curve {
  float value, slope;
};

// The result is value * factor. `factor` is from the other half of a gate.
struct Activated {
  float value, slope, factor, factor_gradient;
};

struct ActivationFunction {
  Activation kind;
  bool gated;
  float alpha, limit, offset;

  template <class Op>
  static ActivationFunction of(const Op& a) {
    // Without a gate, `b` reads as zero and its factor is 1.
    return {a.kind, a.gated, a.alpha, a.limit, a.gated ? a.offset : 1};
  }

  // Calls `body` with a function from both halves' values to Activated. The choice is made once
  // for a patch. Products are fused by hand, so that `value` has the same bits in every kernel.
  template <class Body>
  TE_DEVICE void choose(Body body) const {
    const Activation kind = TE_AFRESH_ARGUMENT(this->kind);
    // The usual case takes half the arithmetic, which a kernel that also quantizes is short of.
    if (kind == Activation::kSwish && TE_AFRESH_ARGUMENT(limit) == INFINITY) {
      return body([&](float x, float b) {
        x = TE_AFRESH(x), b = TE_AFRESH(b);
        const float s = fast_reciprocal(1 + fast_exp(-x * alpha)), value = x * s;
        return Activated{value, fmaf(fmaf(-value, s, value), alpha, s), b + offset, value};
      });
    }
    const auto limited = [&](auto function) {
      body([&](float x, float b) {
        x = TE_AFRESH(x), b = TE_AFRESH(b);
        const Curve y = function(x > limit ? limit : x);
        const bool clips = fabsf(b) > limit;
        const float factor = (clips ? copysignf(limit, b) : b) + offset;
        return Activated{y.value, x > limit ? 0 : y.slope, factor, clips ? 0 : y.value};
      });
    };
    if (kind == Activation::kRelu || kind == Activation::kSquaredRelu) {
      const bool squared = kind == Activation::kSquaredRelu;
      limited([&](float x) {
        const float positive = x <= 0 ? 0 : x, step = x > 0 ? 1 : positive;
        return squared ? Curve{positive * positive, 2 * positive} : Curve{positive, step};
      });
    } else {
      // GELU's (1 + tanh(u)) / 2 is sigmoid(2u), so it is a swish with a cubic term.
      const bool gelu = kind == Activation::kGelu, bare = kind == Activation::kSigmoid;
      const float linear = gelu ? 1.5957691216f : bare ? 1 : alpha;
      const float cubic = gelu ? 0.0713548163f : 0, weighted = !bare;
      limited([&](float x) {
        const float bend = cubic * x, s = fast_reciprocal(1 + fast_exp(-x * fmaf(bend, x, linear)));
        const float value = bare ? s : x * s;
        return Curve{value, weighted * s + (value - value * s) * fmaf(3 * bend, x, linear)};
      });
    }
  }
};

// In activation_forward.cu.
void activate(const Tensor& x, const ActivationFunction& f, const Sink& sink, const Queue& queue);

}  // namespace te
