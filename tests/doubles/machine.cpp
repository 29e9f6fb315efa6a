// The state behind machine.h, and the double of the HIP runtime.

#include "machine.h"

#include <hip/hip_runtime_api.h>

#include <cstring>
#include <map>
#include <mutex>
#include <utility>

namespace doubles {
namespace {

Machine current;
std::map<std::string, long> options;
std::mutex log_mutex;
std::string log;

}  // namespace

const Machine& machine() { return current; }

long option(const std::string& name, long fallback) {
  const auto found = options.find(name);
  return found == options.end() ? fallback : found->second;
}

Record::~Record() {
  const std::lock_guard<std::mutex> lock(log_mutex);
  log += text_.str() + "}\n";
}

extern "C" {

void doubles_start(const char* card, int rocm) {
  current = {card, rocm};
  options.clear();
  log.clear();
}

void doubles_set(const char* name, long value) { options[name] = value; }
void doubles_capture(int capturing) { current.capturing = capturing; }

const char* doubles_take_log() {
  static std::string taken;
  const std::lock_guard<std::mutex> lock(log_mutex);
  return (taken = std::exchange(log, "")).c_str();
}

}  // extern "C"
}  // namespace doubles

using doubles::machine;

hipError_t hipGetDeviceCount(int* count) {
  *count = !machine().card.empty();
  return *count ? hipSuccess : hipErrorNoDevice;
}

hipError_t hipGetLastError() { return hipSuccess; }

hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind, hipStream_t) {
  std::memcpy(to, from, bytes);
  return hipSuccess;
}

hipError_t hipStreamSynchronize(hipStream_t) { return hipSuccess; }

hipError_t hipStreamIsCapturing(hipStream_t, hipStreamCaptureStatus* status) {
  if (machine().card.empty()) return hipErrorNoDevice;
  *status = machine().capturing ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
  return hipSuccess;
}
