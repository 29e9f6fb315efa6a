// The optimizers' steps, and the scaling and norms of gradients, each over a list of tensors.

#include <cmath>

#include "kernels/reduce.h"
#include "kernels/tensor_list.h"

namespace te {
namespace {

constexpr auto array = FloatArray::of;
using Run = Floats<kRun>;

TE_DEVICE bool is_finite(float x) { return (bits_of(x) & kMagnitudeBits) < kInfinityBits; }

// A float32 is its bfloat16, rounded half away from zero, plus a signed 16-bit remainder.
TE_DEVICE void add_remainders(Run& x, const FloatArray::Narrow& remainders) {
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const int remainder = int16_t(remainders.unit(i));
    // A weight that its user has set to zero must not borrow, which would make it NaN.
    if (remainder > 0 || bits_of(x[i]) << 1) x[i] = float_of(bits_of(x[i]) + remainder);
  }
}

TE_DEVICE FloatArray::Narrow split_remainders(Run& x) {
  FloatArray::Narrow remainders{};
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const uint32_t bits = x[i] == x[i] ? bits_of(x[i]) : kNanBits;  // others may carry into -0
    remainders.words[i / 2] |= (bits & 0xFFFF) << i % 2 * 16;
    x[i] = float_of((bits + 0x8000) & 0xFFFF0000);
  }
  return remainders;
}

struct AdamItem : Chunked {
  FloatArray grad, param, exp_avg, exp_avg_sq, copy, remainder;
  const int *skip, *step;
  const float *lr, *inv_scale;

  static AdamItem of(const Adam& a) {
    return {{a.n},
            array(a.grad),
            array(a.param),
            array(a.exp_avg),
            array(a.exp_avg_sq),
            array(a.copy),
            array(a.remainder),
            a.skip.as<int>(),
            a.device_step.as<int>(),
            a.device_lr.as<float>(),
            a.inv_scale.as<float>()};
  }
};

struct AdamOptions {
  float lr, step, beta1, beta2, eps;
  float log_beta1, log_beta2;  // minus infinity without bias correction
  float l2, decay;             // one of them is the weight decay, and the other 0
};

TE_KERNEL(kListThreads, 4) void adam_kernel(TE_PARAMS List<AdamItem, AdamOptions> list) {
  int64_t chunk;
  const AdamItem& t = list.mine(chunk);
  const AdamOptions& o = list.options;
  if (t.skip && *t.skip) return;
  const float lr = t.lr ? *t.lr : o.lr, step = fmaxf(t.step ? float(*t.step) : o.step, 1);
  const float inv_scale = t.inv_scale ? *t.inv_scale : 1;
  const float unbias1 = -1 / expm1f(step * o.log_beta1), unbias2 = -1 / expm1f(step * o.log_beta2);

  for_each_run(chunk, t.size, [&](const RunPlace& place) {
    const auto raw_g = t.grad.fetch(place), raw_p = t.param.fetch(place);
    const auto raw_m = t.exp_avg.fetch(place), raw_v = t.exp_avg_sq.fetch(place);
    Run g = t.grad.values_of(raw_g), p = t.param.values_of(raw_p);
    Run m = t.exp_avg.values_of(raw_m), v = t.exp_avg_sq.values_of(raw_v);
    if (t.remainder.data) add_remainders(p, t.remainder.fetch_narrow(place));
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      g[i] *= inv_scale;
      const float total = g[i] + o.l2 * p[i];
      m[i] = o.beta1 * m[i] + (1 - o.beta1) * total;
      v[i] = o.beta2 * v[i] + (1 - o.beta2) * total * total;
      p[i] -= lr * (m[i] * unbias1 / (sqrtf(v[i] * unbias2) + o.eps) + o.decay * p[i]);
    }
    if (t.inv_scale) t.grad.store(place, g);
    if (t.copy.data) t.copy.store(place, p);
    if (t.remainder.data) t.remainder.store_narrow(place, split_remainders(p));
    t.param.store(place, p);
    t.exp_avg.store(place, m);
    t.exp_avg_sq.store(place, v);
  });
}

struct SgdItem : Chunked {
  FloatArray grad, param, velocity, copy;
  const int* skip;

  static SgdItem of(const Sgd& a) {
    return {{a.n},         array(a.grad),   array(a.param), array(a.velocity),
            array(a.copy), a.skip.as<int>()};
  }
};

struct SgdOptions {
  float lr, momentum, dampening, inv_scale;
  float decay_before, decay_after;  // the momentum
  bool nesterov, first;
};

TE_KERNEL(kListThreads, 4) void sgd_kernel(TE_PARAMS List<SgdItem, SgdOptions> list) {
  int64_t chunk;
  const SgdItem& t = list.mine(chunk);
  const SgdOptions& o = list.options;
  if (t.skip && *t.skip) return;
  const bool moving = t.velocity.data && !o.first;

  for_each_run(chunk, t.size, [&](const RunPlace& place) {
    const auto raw_g = t.grad.fetch(place), raw_p = t.param.fetch(place);
    Run v = moving ? t.velocity.values_of(t.velocity.fetch(place)) : Run{};
    Run g = t.grad.values_of(raw_g), p = t.param.values_of(raw_p);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float total = g[i] * o.inv_scale + o.decay_before * p[i];
      v[i] = moving ? o.momentum * v[i] + (1 - o.dampening) * total : total;
      p[i] -= o.lr * ((o.nesterov ? total + o.momentum * v[i] : v[i]) + o.decay_after * p[i]);
    }
    t.param.store(place, p);
    if (t.velocity.data) t.velocity.store(place, v);
    if (t.copy.data) t.copy.store(place, p);
  });
}

struct RescaleItem : Chunked {
  FloatArray x, out;
  const float* factor;
  int* overflow;

  static RescaleItem of(const Rescale& a) {
    return {{a.n}, array(a.x), array(a.out), a.device_factor.as<float>(), a.overflow.as<int>()};
  }
};

TE_KERNEL(kListThreads, 4) void rescale_kernel(TE_PARAMS List<RescaleItem, float> list) {
  int64_t chunk;
  const RescaleItem& t = list.mine(chunk);
  const float factor = t.factor ? *t.factor : list.options;
  float amax = 0;
  for_each_run(chunk, t.size, [&](const RunPlace& place) {
    Run x = t.x.values_of(t.x.fetch(place));
#pragma unroll
    for (int i = 0; i < kRun; ++i) amax = raise_amax(amax, x[i]), x[i] *= factor;
    t.out.store(place, x);
  });
  if (!is_finite(amax)) *t.overflow = 1;
}

struct NormItem {
  int64_t size, parts;
  FloatArray x;
  const float* inv_scale;
  float* norms;
  int* overflow;

  int64_t blocks() const { return parts; }
  static NormItem of(const PartialNorms& a) {
    return {a.n,
            a.parts,
            array(a.x),
            a.inv_scale.as<float>(),
            a.norms.as<float>(),
            a.overflow.as<int>()};
  }
};

struct NoOptions {};

TE_KERNEL(kListThreads, 4) void partial_norms_kernel(TE_PARAMS List<NormItem, NoOptions> list) {
  __shared__ float waves[1][kMostWaves];
  int64_t part;
  const NormItem& t = list.mine(part);
  const float inv_scale = t.inv_scale ? *t.inv_scale : 1;
  float sum[1] = {0};
  for (int64_t chunk = part; chunk * kChunk < t.size; chunk += t.parts) {
    for_each_run(chunk, t.size, [&](const RunPlace& place) {
      const Run x = t.x.values_of(t.x.fetch(place));
#pragma unroll
      for (int i = 0; i < kRun; ++i) sum[0] += (x[i] * inv_scale) * (x[i] * inv_scale);
    });
  }
  reduce_team(sum, kListThreads, waves, Sum{});
  if (threadIdx.x > 0) return;
  t.norms[part] = sqrtf(sum[0]);
  if (!is_finite(sum[0])) *t.overflow = 1;
}

struct ScalesItem {
  int64_t size;
  const float* amax;
  float *scale, *scale_inv;

  int64_t blocks() const { return ceil_div(size, kListThreads); }
  static ScalesItem of(const ComputeScales& a) {
    return {a.n, a.amax.as<float>(), a.scale.as<float>(), a.scale_inv.as<float>()};
  }
};

struct ScalesOptions {
  float fp8_max, epsilon;
  bool power_of_two;
};

TE_KERNEL(kListThreads, 4)
void compute_scales_kernel(TE_PARAMS List<ScalesItem, ScalesOptions> list) {
  int64_t block;
  const ScalesItem& t = list.mine(block);
  const ScalesOptions& o = list.options;
  const int64_t i = block * kListThreads + threadIdx.x;
  if (i >= t.size) return;
  const float scale = scale_from_amax(t.amax[i], o.fp8_max, o.power_of_two, o.epsilon);
  t.scale[i] = scale;
  t.scale_inv[i] = 1 / scale;
}

}  // namespace

void launch(const std::vector<Adam>& all, const Queue& queue) {
  if (all.empty()) return;
  for (const Adam& a : all) {
    if (a.remainder) Expect("param", a.param, false).dtype(DType::kBfloat16);
  }
  const Adam& a = all[0];
  const auto log_of = [&](double beta) { return float(std::log(a.bias_correction ? beta : 0)); };
  const float decay = a.decoupled ? a.weight_decay : 0;
  const AdamOptions options{a.lr,  float(a.step),   a.beta1,         a.beta2,
                            a.eps, log_of(a.beta1), log_of(a.beta2), a.weight_decay - decay,
                            decay};
  run_list(adam_kernel, all, options, queue);
}

void launch(const std::vector<Sgd>& all, const Queue& queue) {
  if (all.empty()) return;
  const Sgd& a = all[0];
  const float after = a.decay_after_momentum ? a.weight_decay : 0;
  const SgdOptions options{a.lr,  a.momentum, a.dampening, a.inv_scale, a.weight_decay - after,
                           after, a.nesterov, a.first};
  run_list(sgd_kernel, all, options, queue);
}

void launch(const std::vector<Rescale>& all, const Queue& queue) {
  if (!all.empty()) run_list(rescale_kernel, all, all[0].factor, queue);
}

void launch(const std::vector<PartialNorms>& all, const Queue& queue) {
  run_list(partial_norms_kernel, all, NoOptions{}, queue);
}

void launch(const std::vector<ComputeScales>& all, const Queue& queue) {
  if (all.empty()) return;
  const ScalesOptions options{all[0].fp8_max, all[0].epsilon, all[0].power_of_two};
  run_list(compute_scales_kernel, all, options, queue);
}

}  // namespace te
