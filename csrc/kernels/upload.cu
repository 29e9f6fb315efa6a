#include <algorithm>

#include "kernels/upload.h"
#include "platform/platform.h"

namespace te {
namespace {

constexpr size_t kValuesPerLaunch = 256;

struct UploadParams {
  int64_t* out;
  int64_t values[kValuesPerLaunch];
};

// A block for each value, since arguments are best read at an index that a whole wave shares.
TE_KERNEL(kLargestWave, 1) void upload_kernel(TE_PARAMS UploadParams p) {
  if (threadIdx.x == 0) p.out[blockIdx.x] = p.values[blockIdx.x];
}

}  // namespace

void launch(const Upload& a, const Queue& queue) {
  for (size_t first = 0; first < a.values.size(); first += kValuesPerLaunch) {
    const size_t count = std::min(kValuesPerLaunch, a.values.size() - first);
    UploadParams p{a.out.as<int64_t>() + first, {}};
    std::copy_n(&a.values[first], count, p.values);
    run(upload_kernel, count, kLargestWave, queue, p);
  }
}

}  // namespace te
