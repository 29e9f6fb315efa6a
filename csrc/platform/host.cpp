// The fiber scheduler behind host.h.

#include <memory>
#include <mutex>
#include <vector>

#include "platform/host_context.h"
#include "platform/platform.h"
#include "platform/runtime.h"

namespace te {

Index threadIdx, blockIdx, blockDim, gridDim;

namespace {

enum class State { kReady, kAtShuffle, kAtBarrier, kDone };

void fiber_main();

struct Fiber {
  Context context{fiber_main};
  State state;
  float offered, received;
  int partner;
};

std::mutex one_grid_at_a_time;  // shared memory is static
std::vector<std::unique_ptr<Fiber>> fibers;
Context scheduler;
const std::function<void()>* body;
int lanes_in_wave = 32;

void wait_as(State state) {
  Fiber& fiber = *fibers[threadIdx.x];
  fiber.state = state;
  fiber.context.switch_to(scheduler);
}

void fiber_main() {
  for (;;) {
    (*body)();
    wait_as(State::kDone);
  }
}

// Runs a wave, through its shuffles, up to a barrier or its end. No other wave moves meanwhile,
// so a missing barrier gives a wrong result instead of passing by luck.
State run_wave(int first) {
  const int end = first + lanes_in_wave;
  for (;;) {
    for (int i = first; i < end; ++i) {
      threadIdx.x = i;
      scheduler.switch_to(fibers[i]->context);
      if (fibers[i]->state != fibers[first]->state) throw std::logic_error("a wave diverged");
    }
    if (fibers[first]->state != State::kAtShuffle) return fibers[first]->state;
    for (int i = first; i < end; ++i) fibers[i]->received = fibers[fibers[i]->partner]->offered;
  }
}

void run_block(int threads) {
  for (State state = State::kReady; state != State::kDone;) {
    state = run_wave(0);
    for (int first = lanes_in_wave; first < threads; first += lanes_in_wave) {
      if (run_wave(first) != state) throw std::logic_error("a wave missed a barrier");
    }
  }
}

}  // namespace

int wave_size() { return lanes_in_wave; }

void set_wave_size(int lanes) {
  TE_REQUIRE(lanes == kSmallestWave || lanes == kLargestWave, "a wave has 32 or 64 lanes");
  const std::lock_guard<std::mutex> lock(one_grid_at_a_time);
  lanes_in_wave = lanes;
}

void __syncthreads() { wait_as(State::kAtBarrier); }

float shuffle_xor(float value, int mask) {
  Fiber& fiber = *fibers[threadIdx.x];
  fiber.offered = value;
  fiber.partner = threadIdx.x ^ mask % lanes_in_wave;
  wait_as(State::kAtShuffle);
  return fiber.received;
}

void vendor::run_grid(unsigned blocks, int threads, const std::function<void()>& kernel) {
  const std::lock_guard<std::mutex> lock(one_grid_at_a_time);
  if (threads % kLargestWave) throw std::logic_error("a block must hold whole waves");
  while (fibers.size() < size_t(threads)) fibers.push_back(std::make_unique<Fiber>());
  body = &kernel;
  gridDim.x = blocks, blockDim.x = threads;
  try {
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) run_block(threads);
  } catch (...) {
    fibers.clear();  // some are in the middle of this kernel
    throw;
  }
}

}  // namespace te
