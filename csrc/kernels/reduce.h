// Reductions across threads, and down the columns of partial sums.
#pragma once

#include "platform/platform.h"

namespace te {

struct Sum {
  static constexpr float kNeutral = 0;
  TE_DEVICE float operator()(float a, float b) const { return a + b; }
};
struct Amax {
  static constexpr float kNeutral = 0;
  TE_DEVICE float operator()(float a, float b) const { return raise_amax(a, b); }
};

// Over each aligned run of `lanes` lanes, a power of two. A run ends with its wave.
template <class Combine>
TE_DEVICE float reduce_lanes(float value, int lanes, Combine combine) {
#pragma unroll
  for (int mask = 1; mask < wave_size(); mask *= 2) {
    if (mask < lanes) value = combine(value, shuffle_xor(value, mask));
  }
  return value;
}

constexpr int kMostWaves = 1024 / kSmallestWave;

// Over each aligned run of `team` threads: a power of two up to kLargestWave, or a multiple of it.
// The whole block calls this. `shared` may be used again after the next barrier.
template <class Combine, int N>
TE_DEVICE void reduce_team(float (&values)[N], int team, float (&shared)[N][kMostWaves],
                           Combine combine) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = reduce_lanes(values[i], team, combine);
  if (team <= wave_size()) return;
  if (TE_AFRESH(threadIdx.x % wave_size()) == 0) {
#pragma unroll
    for (int i = 0; i < N; ++i) shared[i][threadIdx.x / wave_size()] = values[i];
  }
  __syncthreads();
  const int waves = team / wave_size(), first = threadIdx.x / team * waves;
  const int lane = threadIdx.x % wave_size();
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float of_wave = lane < waves ? shared[i][first + lane] : Combine::kNeutral;
    values[i] = reduce_lanes(of_wave, wave_size(), combine);
  }
}

// out[j] = the sum of partial[:, j], in a fixed order, for `partial` of shape [rows, out's size].
void sum_columns(const float* partial, int64_t rows, const Tensor& out, const Queue& queue);

}  // namespace te
