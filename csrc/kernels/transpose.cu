// The transpose of a matrix of bytes.

#include "kernels/tile.h"

namespace te {
namespace {

struct TransposeParams {
  const uint8_t* data;
  uint8_t* data_t;
  int64_t m, n;
};

TE_KERNEL(kTileThreads, 3) void transpose_kernel(TE_PARAMS TransposeParams p) {
  __shared__ TransposeBuffer buffer;
  const unsigned across = tiles_over(p.n);
  const Place at(blockIdx.x / across, blockIdx.x % across);
  Patch<uint8_t> bytes;
  Extent{p.m, p.n}.of(p.data).load(at.row, at.column, bytes);
  transpose(bytes);
  buffer.store(at, bytes, Extent{p.n, p.m}.of(p.data_t));
}

}  // namespace

void launch(const Transpose& a, const Queue& queue) {
  const TransposeParams p{a.data.as<uint8_t>(), a.data_t.as<uint8_t>(), a.m, a.n};
  run(transpose_kernel, tiles_over(a.m) * tiles_over(a.n), kTileThreads, queue, p);
}

}  // namespace te
