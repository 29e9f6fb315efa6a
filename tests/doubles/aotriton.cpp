// The double of AOTriton's attn_fwd and attn_bwd, for the release whose headers are installed.

#include <aotriton/flash.h>

#include "attention_math.h"
#include "machine.h"

namespace AOTRITON_NS {

template class TensorView<1>;
template class TensorView<2>;
template class TensorView<3>;
template class TensorView<4>;

namespace v3::flash {
namespace {

using namespace doubles;

constexpr int kRelease = AOTRITON_VERSION_MINOR;

template <class Value, class View>
Value* writable(const View& view) {
  return static_cast<Value*>(const_cast<void*>(view.data_ptr()));
}

struct Sequence {
  int64_t batch, start, length;

  Sequence(int64_t index, const T4& tensor, const T1& offsets)
      : batch(index), start(0), length(tensor.size(2)) {
    if (const auto* totals = static_cast<const int32_t*>(offsets.data_ptr())) {
      batch = 0, start = totals[index], length = totals[index + 1] - start;
    }
  }

  Matrix of(const T4& tensor, int64_t head) const {
    const Element element = tensor.dtype() == kFloat32   ? Element::kFloat32
                            : tensor.dtype() == kFloat16 ? Element::kFloat16
                                                         : Element::kBfloat16;
    const int64_t offset =
        batch * tensor.stride(0) + head * tensor.stride(1) + start * tensor.stride(2);
    return {tensor.data_ptr(), element, offset, int64_t(tensor.stride(2))};
  }
};

template <class Parameters>
hipError_t check(const Parameters& p, int32_t version) {
  if (version != Parameters::kVersion) return hipErrorInvalidSymbol;
  if (p.B && p.causal_type != CausalType::None) return hipErrorSharedObjectSymbolNotFound;
  if (p.Q.size(3) > 512 || p.Q.size(3) % 8) return hipErrorInvalidValue;
  if (bool(p.cu_seqlens_q) != (p.varlen_type == VarlenType::CompactVarlen)) crash("varlen_type");
  if (p.dropout_p > 0 && !(p.philox_seed_ptr && p.philox_offset1)) crash("dropout has no seed");
  for (const T4* tensor : {&p.Q, &p.K, &p.V, &p.Out}) {
    if (tensor->stride(3) != 1 || tensor->dtype() != p.Q.dtype()) crash("an unsupported operand");
  }
  return hipSuccess;
}

template <class Parameters>
Head::Cell bias_of(const Parameters& p, const Matrix& bias) {
  const bool masked = p.causal_type == CausalType::WindowedAttention;
  const int64_t left = p.window_left, right = p.window_right;
  return [=](int64_t i, int64_t j) {
    if (masked && (j < i - left || j > i + right)) return -INFINITY;
    return bias.base ? bias.get(i, j) : 0;
  };
}

template <class Parameters>
Head::Cell dropout_of(const Parameters& p, int64_t head) {
  const float drop = p.dropout_p;
  const auto read = [&](const T0& word) { return drop > 0 ? *writable<uint64_t>(word) : 0; };
  const uint64_t seed = read(p.philox_seed_ptr), offset = read(p.philox_offset1) + p.philox_offset2;
  return [=](int64_t i, int64_t j) {
    return uniform(seed, offset, head, i, j) >= drop ? 1 / (1 - drop) : 0;
  };
}

// Calls `visit(head, h, queries, keys, lse_offset)` for each head of each sequence.
template <class Parameters, class Visit>
void for_each_head(const Parameters& p, Visit visit) {
  const bool packed = p.cu_seqlens_q;
  const int64_t sequences = packed ? p.cu_seqlens_q.size(0) - 1 : p.Q.size(0), heads = p.Q.size(1);
  const int64_t longest = packed ? p.Max_seqlen_q : p.Q.size(2);
  for (int64_t b = 0; b < sequences; ++b) {
    const Sequence queries(b, p.Q, p.cu_seqlens_q), keys(b, p.K, p.cu_seqlens_k);
    if (packed && (queries.length > longest || keys.length > p.Max_seqlen_k)) {
      return crash("a sequence beyond the grid");
    }
    if ((queries.length == 0) != (keys.length == 0)) return crash("a read past an empty sequence");
    const bool blind = p.window_right < 0 || queries.length - p.window_left > keys.length;
    if (p.causal_type != CausalType::None && blind && p.Q.size(3) % 16) {
      return crash("zeros for a whole block of the head");
    }
    for (int64_t h = 0; h < heads; ++h) {
      int64_t lse = (b * heads + h) * longest;
      if (packed && kRelease >= 12) {
        lse = h * static_cast<const int32_t*>(p.cu_seqlens_q.data_ptr())[sequences] + queries.start;
      }
      if (lse + queries.length > int64_t(p.L.size(0) * p.L.size(1))) return crash("L is too small");
      const int64_t group = h / (heads / p.K.size(1));
      const Head head{queries.length,
                      keys.length,
                      int64_t(p.Q.size(3)),
                      p.Sm_scale,
                      queries.of(p.Q, h),
                      keys.of(p.K, group),
                      keys.of(p.V, group),
                      queries.of(p.Out, h),
                      writable<float>(p.L) + lse,
                      bias_of(p, queries.of(p.B, h)),
                      dropout_of(p, b * heads + h)};
      visit(head, h, queries, keys, lse);
    }
  }
}

template <class Member>
T2 acquire(Member& member) {
  if constexpr (requires { member.eager; }) {
    return member.eager ? member.eager : member.acquire(&member);
  } else {
    return member.acquire(member.cookie);
  }
}

}  // namespace

attn_fwd_params::attn_fwd_params() {}
attn_bwd_params::attn_bwd_params() {}

hipError_t attn_fwd(const attn_fwd_params& p, int32_t version, Stream, const attn_options*) {
  if (const hipError_t status = check(p, version)) return status;
  Record("attn_fwd")("q", intptr_t(p.Q.data_ptr()));
  if (p.causal_type != CausalType::None && !p.cu_seqlens_q) {
    auto* counter = writable<int32_t>(p.persistent_atomic_counter);
    if (!counter || *counter != 0) return crash("tiles would be skipped"), hipSuccess;
    *counter = 1;
  }
  for_each_head(p, [&](const Head& head, auto&&...) {
    head.forward(head.queries);
    std::replace(head.lse, head.lse + head.queries, -INFINITY, INFINITY);  // where no key is seen
  });
  return hipSuccess;
}

hipError_t attn_bwd(const attn_bwd_params& p, int32_t version, Stream,
                    const attn_options* options) {
  if (const hipError_t status = check(p, version)) return status;
  Record("attn_bwd")("deterministic", true);
  // Left to itself, it may choose assembly, which sums the query gradient in DQ_ACC.
  if (!p.DQ_ACC && !(options && options->force_backend_index == 0)) crash("DQ_ACC is missing");
  if (kRelease < 12 && p.B && p.B.stride(1) && p.K.size(1) != p.Q.size(1))
    crash("another head's bias");
  float* delta = writable<float>(acquire(p.D));
  const int64_t ratio = p.Q.size(1) / p.K.size(1);
  std::vector<float> dk_sums, dv_sums;
  const auto visit = [&](const Head& head, int64_t h, const Sequence& queries, const Sequence& keys,
                         int64_t lse) {
    const int64_t d = head.d;
    std::vector<float> dq(queries.length * d), dk(keys.length * d), dv(dk);
    if (h % ratio == 0) dk_sums = dv_sums = dk;
    const auto wrap = [&](const std::vector<float>& x) {
      return Matrix{x.data(), Element::kFloat32, 0, d};
    };
    head.backward(queries.of(p.DO, h), delta + lse, wrap(dk), wrap(dv), queries.of(p.DB, h),
                  [&](int64_t i, int64_t, const float* share) { head.add(&dq[i * d], 1, share); });
    for (size_t i = 0; i < dq.size(); ++i) queries.of(p.DQ, h).set(i / d, i % d, dq[i]);
    for (size_t i = 0; i < dk.size(); ++i) {
      keys.of(p.DK, h / ratio).set(i / d, i % d, dk_sums[i] += dk[i]);
      keys.of(p.DV, h / ratio).set(i / d, i % d, dv_sums[i] += dv[i]);
    }
  };
  for_each_head(p, visit);
  return hipSuccess;
}

}  // namespace v3::flash
}  // namespace AOTRITON_NS

extern "C" __attribute__((visibility("default"))) int doubles_aotriton_release() {
  return AOTRITON_VERSION_MINOR;
}
