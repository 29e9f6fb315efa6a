// The activation functions and their slopes. Comparisons are written so that NaN passes through.
#pragma once

#include "kernels/sink.h"

namespace te {

struct Activated {
  float value, slope;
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

  // Calls `body` with a function from a float to Activated. The choice is made once for a patch.
  template <class Body>
  TE_DEVICE void choose(Body body) const {
    const auto limited = [&](auto function) {
      body([&](float x) {
        x = TE_AFRESH(x);
        const Activated y = function(x > limit ? limit : x);
        return Activated{y.value, x > limit ? 0 : y.slope};
      });
    };
    if (kind == Activation::kRelu || kind == Activation::kSquaredRelu) {
      const bool squared = kind == Activation::kSquaredRelu;
      limited([&](float x) {
        const float positive = x <= 0 ? 0 : x, step = x > 0 ? 1 : positive;
        return squared ? Activated{positive * positive, 2 * positive} : Activated{positive, step};
      });
    } else {
      // GELU's (1 + tanh(u)) / 2 is sigmoid(2u), so it is a swish with a cubic term.
      const bool gelu = kind == Activation::kGelu, bare = kind == Activation::kSigmoid;
      const float linear = gelu ? 1.5957691216f : bare ? 1 : alpha;
      const float cubic = gelu ? 0.0713548163f : 0, weighted = !bare;
      limited([&](float x) {
        // Fused by hand, so that the value has the same bits whether or not the slope is used.
        const float bend = cubic * x, s = fast_reciprocal(1 + fast_exp(-x * fmaf(bend, x, linear)));
        const float value = bare ? s : x * s;
        return Activated{value, weighted * s + (value - value * s) * fmaf(3 * bend, x, linear)};
      });
    }
  }

  // The other half of a gate.
  TE_DEVICE bool clips(float b) const { return fabsf(b) > limit; }
  TE_DEVICE float factor(float b) const { return (clips(b) ? copysignf(limit, b) : b) + offset; }
};

// In activation_forward.cu.
void activate(const Tensor& x, const ActivationFunction& f, const Sink& sink, const Queue& queue);

}  // namespace te
