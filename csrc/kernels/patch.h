// What a thread does alone with its 8 x 8 values: find their amaxes, and encode them.
#pragma once

#include "kernels/tile.h"

namespace te {

// Magnitudes order as their bits do, with NaN on top. So 16-bit values are compared two at a time.
template <class T>
struct Magnitudes {
  using Word = Pack<T, 4 / sizeof(T)>;

  TE_DEVICE static uint32_t raise(uint32_t amax, uint32_t word) {
    if constexpr (sizeof(T) == 2) return max_of_halves(amax, word & 0x7FFF7FFF);
    return amax > (word & kMagnitudeBits) ? amax : word & kMagnitudeBits;
  }

  template <int N>
  TE_DEVICE static uint32_t raise(uint32_t amax, const Pack<T, N>& row) {
#pragma unroll
    for (const uint32_t word : row.words) amax = raise(amax, word);
    return amax;
  }

  TE_DEVICE static float value(uint32_t amax) {
    return Word{{sizeof(T) == 2 ? raise(amax, amax >> 16) : amax}}[0];
  }

  TE_DEVICE static float of_row(const Row<T>& row) { return value(raise(0, row)); }

  TE_DEVICE static float of_patch(const Patch<T>& patch) {
    uint32_t amax = 0;
#pragma unroll
    for (const Row<T>& row : patch) amax = raise(amax, row);
    return value(amax);
  }

  TE_DEVICE static Row<T> of_columns(const Patch<T>& patch) {
    Row<T> amax{};
#pragma unroll
    for (const Row<T>& row : patch) {
#pragma unroll
      for (int w = 0; w < Row<T>::kWords; ++w) amax.words[w] = raise(amax.words[w], row.words[w]);
    }
    return amax;
  }
};

// Cards train in their own flavour, so this loop is kept small rather than quick.
TE_DEVICE uint32_t pack_fp8_in_software(float a, float b, float c, float d, Fp8 format) {
  uint32_t word = 0;
#pragma unroll 1
  for (int i = 0; i < 4; ++i, a = b, b = c, c = d) word |= encode_fp8(a, format) << 8 * i;
  return word;
}

// bytes[i][j] = value(i, j) as FP8. Saturates at the largest finite value; NaN stays NaN.
template <class Value>
TE_DEVICE void encode(Fp8 format, Patch<uint8_t>& bytes, Value value) {
  const auto with = [&](auto pack) {
#pragma unroll
    for (int word = 0; word < 2 * kPatch; ++word) {
      const int i = word / 2, j = word % 2 * 4;
      bytes[i].words[word % 2] =
          pack(value(i, j), value(i, j + 1), value(i, j + 2), value(i, j + 3));
    }
  };
  if (!TE_LIKELY(converts_in_hardware(format))) {
    with([&](auto... x) { return pack_fp8_in_software(x..., format); });
  } else if (is_e4m3(format)) {
    with([](auto... x) { return pack_fp8<true>(x...); });
  } else {
    with([](auto... x) { return pack_fp8<false>(x...); });
  }
}

}  // namespace te
