// FP8 values times their inverse scales.

#include "kernels/tile.h"

namespace te {
namespace {

struct DequantizeParams {
  const uint8_t* data;
  const void* scale_inv;
  void* out;
  int64_t m, n, n_padded;
  ScaleLayout layout;
  Fp8 format;
};

// The inverse scale of each row of a patch. Rows outside the matrix repeat the last one's.
TE_DEVICE Floats<kPatch> scales_of(const DequantizeParams& p, const Place& at) {
  Floats<kPatch> result{};
  if (at.row >= p.m || at.column >= p.n) return result;
  const Scaling scaling = p.layout.scaling;
  const int64_t block = is_mx(scaling) ? at.column / 32 : at.column / 128;
  const int64_t first = is_blocked(scaling) ? p.layout.index(at.row, block) : 0;
  const int64_t step = is_mx(scaling) ? p.layout.inner : scaling == Scaling::kBlock1D;
  const int last = Row<float>::clamp(p.m - at.row) - 1;
  const auto gather = [&](const auto* scales, auto value_of) {
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      result[i] = value_of(scales[first + (i < last ? i : last) * step]);
    }
  };
  if (is_mx(scaling)) {
    gather(static_cast<const uint8_t*>(p.scale_inv), [](uint8_t e) { return mx_scale_inv(e); });
  } else {
    gather(static_cast<const float*>(p.scale_inv), [](float scale) { return scale; });
  }
  return result;
}

template <class T>
TE_KERNEL(kTileThreads, sizeof(T) == 2 ? 3 : 2)
void dequantize_kernel(TE_PARAMS DequantizeParams p) {
  __shared__ float decoded[kTileThreads];  // one table serves all four formats on every card
  decoded[threadIdx.x] = decode_fp8(threadIdx.x, p.format);
  const unsigned across = tiles_over(p.n);
  const Place at(blockIdx.x / across, blockIdx.x % across);
  Patch<uint8_t> bytes;
  Matrix<const uint8_t>{p.data, p.m, p.n, p.n_padded}.load(at.row, at.column, bytes);
  const Floats<kPatch> scale_inv = scales_of(p, at);
  __syncthreads();
  Patch<T> patch;
#pragma unroll
  for (int i = 0; i < kPatch; ++i) {
    Floats<kPatch> values;
#pragma unroll
    for (int j = 0; j < kPatch; ++j) values[j] = decoded[bytes[i].unit(j)] * scale_inv[i];
    patch[i] = Row<T>::rounded(values);
  }
  Extent{p.m, p.n}.of(static_cast<T*>(p.out)).store(at.row, at.column, patch);
}

}  // namespace

void launch(const Dequantize& a, const Queue& queue) {
  TE_REQUIRE(a.scaling != Scaling::kNone, "scaling is NONE, expected that of the data");
  TE_REQUIRE(a.m <= a.m_padded && a.n <= a.n_padded, "out has shape ", a.out.shape_text(),
             ", which is larger than data's ", a.data.shape_text());
  check_scales("scale_inv", a.scale_inv, a.scaling, a.m_padded, a.n_padded);
  const ScaleLayout layout(a.scaling, a.m_padded, a.n_padded);
  const DequantizeParams p{a.data.as<uint8_t>(), a.scale_inv.data, a.out.data, a.m, a.n,
                           a.n_padded,           layout,           a.format};
  with_type(a.dtype, [&](auto type) {
    const int64_t tiles = tiles_over(a.m) * tiles_over(a.n);
    run(dequantize_kernel<decltype(type)>, tiles, kTileThreads, queue, p);
  });
}

}  // namespace te
