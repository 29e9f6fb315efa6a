#include "kernels/reduce.h"
#include "kernels/scaling.h"

namespace te {
namespace {

constexpr int kSumThreads = 512, kMostRowLanes = 64;

struct SumParams {
  const float* partial;
  void* out;
  int64_t rows, n;
  int row_lanes;  // threads that share a column
  DType dtype;
};

TE_KERNEL(kSumThreads, 1) void sum_columns_kernel(TE_PARAMS SumParams p) {
  __shared__ float sums[kSumThreads];
  const int columns = kSumThreads / p.row_lanes, y = threadIdx.x / columns;
  const int64_t column = int64_t(blockIdx.x) * columns + threadIdx.x % columns;
  float sum = 0;
  if (column < p.n) {
#pragma unroll 8
    for (int64_t row = y; row < p.rows; row += p.row_lanes) sum += p.partial[row * p.n + column];
  }
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (y > 0 || column >= p.n) return;
  for (int i = 1; i < p.row_lanes; ++i) sum += sums[i * columns + threadIdx.x];
  if (p.dtype == DType::kFloat32) {
    static_cast<float*>(p.out)[column] = sum;
  } else {
    const uint32_t word = p.dtype == DType::kFloat16 ? pack_half(sum, 0) : pack_bfloat(sum, 0);
    static_cast<uint16_t*>(p.out)[column] = uint16_t(word);
  }
}

}  // namespace

void sum_columns(const float* partial, int64_t rows, const Tensor& out, const Queue& queue) {
  int row_lanes = 1;
  while (row_lanes < kMostRowLanes && 8 * row_lanes < rows) row_lanes *= 2;
  const SumParams p{partial, out.data, rows, out.elements(), row_lanes, out.dtype};
  run(sum_columns_kernel, ceil_div(p.n, kSumThreads / row_lanes), kSumThreads, queue, p);
}

}  // namespace te
