// The delayed-scaling update. A block takes one slot of one module's history.
//
// Row 0 holds the amax since the last update and the last row the one before it. A slot that saw
// nothing stays as it is, so updating twice is harmless. An infinite or NaN amax is forgotten.

#include <algorithm>
#include <cmath>

#include "kernels/reduce.h"
#include "kernels/scaling.h"

namespace te {
namespace {

constexpr int kUpdateThreads = 1024, kModulesPerLaunch = 168;  // as many as fit in the arguments

struct UpdateParams {
  struct Module {
    float *history, *scale;
    int length, slots;
  } modules[kModulesPerLaunch];
  int most_slots;
  float fp8_max, headroom;
  bool most_recent;
};

TE_KERNEL(kUpdateThreads, 1) void update_scales_kernel(TE_PARAMS UpdateParams p) {
  __shared__ float waves[1][kMostWaves];
  const auto [history, scale, length, slots] = p.modules[blockIdx.x / p.most_slots];
  const int slot = blockIdx.x % p.most_slots;
  if (slot >= slots) return;
  const float latest = history[slot];
  __syncthreads();
  if (latest == 0) return;
  if (threadIdx.x == 0) history[slot] = 0;
  if (bits_of(latest) >= kInfinityBits) return;

  float amax[1] = {latest};
  for (int top = 1; top < length; top += kUpdateThreads) {
    const int row = top + threadIdx.x;
    const float old = row < length ? history[row * slots + slot] : 0;
    const float next = row + 1 < length ? history[(row + 1) * slots + slot] : latest;
    __syncthreads();
    if (row < length) history[row * slots + slot] = next;
    if (!p.most_recent && bits_of(old) < kInfinityBits) amax[0] = raise_amax(amax[0], old);
  }
  reduce_team(amax, kUpdateThreads, waves, Amax{});
  if (threadIdx.x == 0) {
    const float ratio = p.fp8_max / amax[0] / p.headroom;
    scale[slot] = fmaxf(fminf(ratio, kLargestScale), kSmallestScale);
  }
}

}  // namespace

void launch(const std::vector<UpdateScales>& all, const Queue& queue) {
  for (const UpdateScales& a : all) {
    TE_REQUIRE(a.length > 0 && a.length * a.slots < 1 << 30, "history has shape ",
               a.history.shape_text(), ", expected at least one row and under 2^30 values");
  }
  for (size_t first = 0; first < all.size(); first += kModulesPerLaunch) {
    UpdateParams p{{}, 0, all[0].fp8_max, std::exp2(all[0].margin), all[0].most_recent};
    const int count = std::min<size_t>(kModulesPerLaunch, all.size() - first);
    for (int i = 0; i < count; ++i) {
      const UpdateScales& a = all[first + i];
      p.modules[i] = {a.history.as<float>(), a.scale.as<float>(), int(a.length), int(a.slots)};
      p.most_slots = std::max(p.most_slots, int(a.slots));
    }
    run(update_scales_kernel, int64_t{count} * p.most_slots, kUpdateThreads, queue, p);
  }
}

}  // namespace te
