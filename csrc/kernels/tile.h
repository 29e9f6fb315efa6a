// A 128 x 128 tile, held by 256 threads in 8 x 8 patches, and its transposed store.
#pragma once

#include "kernels/pack.h"
#include "kernels/scaling.h"

namespace te {

constexpr int kTile = 128, kPatch = 8, kAcross = kTile / kPatch, kTileThreads = kAcross * kAcross;

template <class T>
using Row = Pack<T, kPatch>;
template <class T>
using Patch = Row<T>[kPatch];

// A pass that starts where the one before it ended finds that end of the tensor in the cache.
TE_DEVICE unsigned block_number(bool backwards) {
  return backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
}

// Where a thread's patch lies.
struct Place {
  int x, y;                       // of the patch in its tile
  int64_t tile_row, tile_column;  // of the tile's first value
  int64_t row, column;            // of the patch's first value

  TE_DEVICE Place(unsigned tile_y, unsigned tile_x)
      : x(threadIdx.x % kAcross),
        y(TE_AFRESH(threadIdx.x / kAcross)),
        tile_row(int64_t(tile_y) * kTile),
        tile_column(int64_t(tile_x) * kTile),
        row(tile_row + y * kPatch),
        column(tile_column + x * kPatch) {}
};

// At least one, so that an empty tensor still gets its scale.
TE_ANYWHERE int64_t tiles_over(int64_t size) { return size ? ceil_div(size, kTile) : 1; }

// An [m, n] matrix whose rows are `stride` apart. Outside it, loads give zeros and stores do
// nothing. Bounds and alignment are checked once for a run of rows, which keeps the usual path
// short.
template <class T>
struct Matrix {
  T* data;
  int64_t m, n, stride;

  template <class P, int kRows>
  TE_DEVICE void load(int64_t row, int64_t column, P (&packs)[kRows]) const {
    const T* from = data + row * stride + column;
    if (TE_LIKELY((is_whole<P, kRows>(row, column)))) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) packs[i] = P::load_whole(from + i * stride);
      return;
    }
    const int first = P::clamp(-column), end = P::clamp(n - column);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      packs[i] = P::load_part(from + i * stride, first, row + i < m ? end : 0);
    }
  }

  template <class P, int kRows>
  TE_DEVICE void store(int64_t row, int64_t column, const P (&packs)[kRows]) const {
    T* to = data + row * stride + column;
    if (TE_LIKELY((is_whole<P, kRows>(row, column)))) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) packs[i].store_whole(to + i * stride);
      return;
    }
    const int end = P::clamp(n - column);
#pragma unroll
    for (int i = 0; i < kRows; ++i) packs[i].store_part(to + i * stride, 0, row + i < m ? end : 0);
  }

 private:
  template <class P, int kRows>
  TE_DEVICE bool is_whole(int64_t row, int64_t column) const {
    return row + kRows <= m && stride * sizeof(T) % P::kAlignment == 0 &&
           P::is_whole(data, column, n);
  }
};

struct Extent {
  int64_t m, n;

  template <class T>
  TE_DEVICE Matrix<T> of(T* dense) const {
    return {dense, m, n, n};
  }
};

TE_DEVICE void transpose(Patch<uint8_t>& bytes) {
  Patch<uint8_t> result;
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    const int top = quarter / 2 * 4, word = quarter % 2;
    const auto in = [&](int i) { return bytes[top + i].words[word]; };
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const uint32_t interleave = pair ? 0x7362 : 0x5140;
      const uint32_t upper = select_bytes(in(0), in(1), interleave);
      const uint32_t lower = select_bytes(in(2), in(3), interleave);
      result[4 * word + 2 * pair].words[top / 4] = select_bytes(upper, lower, 0x5410);
      result[4 * word + 2 * pair + 1].words[top / 4] = select_bytes(upper, lower, 0x7632);
    }
  }
#pragma unroll
  for (int i = 0; i < kPatch; ++i) bytes[i] = result[i];
}

// Takes a transposed tile through shared memory, so that it leaves in whole cache lines.
class TransposeBuffer {
 public:
  // The whole block calls this, each thread with the columns of its patch.
  TE_DEVICE void store(const Place& at, const Patch<uint8_t>& columns, const Matrix<uint8_t>& to) {
#pragma unroll
    for (int j = 0; j < kPatch; ++j) {
      cells_[at.x * kPatch + j][at.y ^ at.x] = {columns[j].words[0], columns[j].words[1]};
    }
    __syncthreads();
    constexpr int kLanes = kTile / 16, kLines = kTile * kLanes / kTileThreads;
    const int lane = threadIdx.x % kLanes, top = threadIdx.x / kLanes * kLines, x = top / kPatch;
    Pack<uint8_t> lines[kLines];
#pragma unroll
    for (int i = 0; i < kLines; ++i) {
      const Cell low = cells_[top + i][2 * lane ^ x], high = cells_[top + i][(2 * lane + 1) ^ x];
      lines[i] = {{low.low, low.high, high.low, high.high}};
    }
    to.store(at.tile_column + top, at.tile_row + 16 * lane, lines);
  }

 private:
  struct alignas(8) Cell {
    uint32_t low, high;
  };
  Cell cells_[kTile][kAcross];  // cell y of a line lies at y ^ x, which avoids bank conflicts
};

}  // namespace te
