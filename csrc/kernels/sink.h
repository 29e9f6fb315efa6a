// The kernel that takes a producer's values to every form that a Sink asks for, in one pass.
//
// A producer derives from ProducerOf and has `fill(place, extent, patch)`, which computes a
// thread's 8 x 8 values. It must not read outside its tensors; what it puts outside `extent` is
// dropped.
#pragma once

#include "kernels/patch.h"
#include "kernels/reduce.h"

namespace te {

struct SinkParams {
  Extent extent, padded;
  void* out;
  uint8_t *data, *data_t;
  void *scale_inv, *scale_inv_t;
  const float* scale;  // under Scaling::kCurrent, the amax that a first pass has measured
  float* amax;
  float* partial_sums;
  Scaling scaling;
  Fp8 format;
  bool power_of_two;
  float epsilon;
  bool backwards = false;  // see block_number

  TE_ANYWHERE int64_t tiles() const { return tiles_over(extent.m) * tiles_over(extent.n); }
};

// TE_AFRESH_ARGUMENT of a whole sink: the fields that sizes and conditions follow from.
TE_DEVICE SinkParams afresh_argument(SinkParams p) {
  p.extent = {TE_AFRESH_ARGUMENT(p.extent.m), TE_AFRESH_ARGUMENT(p.extent.n)};
  p.padded = {TE_AFRESH_ARGUMENT(p.padded.m), TE_AFRESH_ARGUMENT(p.padded.n)};
  p.scaling = TE_AFRESH_ARGUMENT(p.scaling), p.format = TE_AFRESH_ARGUMENT(p.format);
  p.power_of_two = TE_AFRESH_ARGUMENT(int(p.power_of_two));
  return p;
}

// The steps around the kernel, in sink.cu.
SinkParams checked_params(const Sink& sink);
SinkParams measuring_pass(SinkParams& final_pass);  // the caller zeroes the amax
void finish_column_sum(const Sink& sink, const Queue& queue);

// The rest of a sink, for a kernel that has written `out` by itself. In quantize.cu.
void quantize_out(const Sink& sink, const Queue& queue);

namespace sink_detail {

constexpr int kMostBlocks = kTile / 32;  // along one line of a tile

// A tile has two sides: side 0 has its rows as lines, side 1 its columns.
struct alignas(16) Shared {
  union {
    float partial[2][kAcross][kTile + 4];  // each patch's share of each line
    TransposeBuffer transposed;
  };
  float scale[2][kMostBlocks][kTile];
  float square_amax[2][kTile / 32];
  float waves[1][kMostWaves];
};

template <class T>
TE_DEVICE void sum_tile_columns(const Patch<T>& patch, const Place& at, const SinkParams& p,
                                Shared& shared) {
#pragma unroll
  for (int j = 0; j < kPatch; ++j) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kPatch; ++i) sum += patch[i][j];
    shared.partial[1][at.y][at.x * kPatch + j] = sum;
  }
  __syncthreads();
  const int64_t column = at.tile_column + threadIdx.x;
  if (TE_AFRESH(unsigned(threadIdx.x)) < kTile && column < p.extent.n && at.tile_row < p.extent.m) {
    float sum = 0;
    for (int y = 0; y < kAcross; ++y) sum += shared.partial[1][y][threadIdx.x];
    p.partial_sums[at.tile_row / kTile * p.extent.n + column] = sum;
  }
  __syncthreads();
}

TE_DEVICE float tensor_scale(const Place& at, const SinkParams& p) {
  float scale = *p.scale;
  if (p.scaling == Scaling::kCurrent) {
    scale = scale_from_amax(scale, max_of(p.format), p.power_of_two, p.epsilon);
  }
  if (at.row == 0 && at.column == 0) *static_cast<float*>(p.scale_inv) = 1 / scale;
  return scale;
}

// The amax of one block of one line, which is `patches` long. The whole block calls this.
TE_DEVICE float block_amax(int side, int line, int block, int patches, bool square,
                           Shared& shared) {
  float amax = 0;
#pragma unroll
  for (int i = 0; i < patches; ++i) {
    amax = raise_amax(amax, shared.partial[side][block * patches + i][line]);
  }
  if (square) amax = reduce_lanes(amax, 32, Amax{});
  if (square && patches == kAcross) {
    auto& quarters = shared.square_amax[side];
    if (line % 32 == 0) quarters[line / 32] = amax;
    __syncthreads();
    for (const float quarter : quarters) amax = raise_amax(amax, quarter);
  }
  return amax;
}

// Fills shared.scale and stores the inverses. Half of the threads take a row, the others a column.
template <class T>
TE_DEVICE void find_block_scales(const Patch<T>& patch, const Place& at, const SinkParams& p,
                                 Shared& shared) {
  const Row<T> columns = Magnitudes<T>::of_columns(patch);
#pragma unroll
  for (int i = 0; i < kPatch; ++i) {
    shared.partial[0][at.x][at.y * kPatch + i] = Magnitudes<T>::of_row(patch[i]);
    shared.partial[1][at.y][at.x * kPatch + i] = columns[i];
  }
  __syncthreads();

  // This side's matrix is [lines, length], and `row` and `tile` are places in it.
  const int side = TE_AFRESH(threadIdx.x / kTile), line = TE_AFRESH(threadIdx.x % kTile);
  const int64_t lines = side ? p.padded.n : p.padded.m, length = side ? p.padded.m : p.padded.n;
  const int64_t row = (side ? at.tile_column : at.tile_row) + line;
  const int64_t tile = (side ? at.tile_row : at.tile_column) / kTile;
  void* const scale_inv = side ? p.scale_inv_t : p.scale_inv;
  const ScaleLayout layout(p.scaling, lines, length);
  const bool square = is_square(p.scaling);
  if (is_mx(p.scaling)) {
    Pack<uint8_t, kMostBlocks> exponents{};
#pragma unroll
    for (int block = 0; block < kMostBlocks; ++block) {
      const float amax = block_amax(side, line, block, 32 / kPatch, square, shared);
      const uint32_t exponent = mx_exponent(amax, max_of(p.format));
      shared.scale[side][block][line] = mx_scale(exponent);
      exponents.words[0] |= exponent << 8 * block;
    }
    const int64_t index = layout.index(row, tile * kMostBlocks);
    if (scale_inv && index >= 0) {
      exponents.store(static_cast<uint8_t*>(scale_inv) + index, 0, kMostBlocks);
    }
  } else {
    const float amax = block_amax(side, line, 0, kAcross, square, shared);
    const float scale = scale_from_amax(amax, max_of(p.format), p.power_of_two, p.epsilon);
    shared.scale[side][0][line] = scale;
    // A square has one scale. In the last tile, the next lines zero the layout's padding.
    const int skip = square ? line : 0;
    const int64_t index = layout.index(row, tile + skip);
    if (scale_inv && index >= 0 && (skip == 0 || tile + 1 == tiles_over(length))) {
      static_cast<float*>(scale_inv)[index] = skip > 0 || row >= lines ? 0 : 1 / scale;
    }
  }
  __syncthreads();
}

template <class T>
TE_DEVICE void quantize_patch(const Patch<T>& patch, const Place& at, const SinkParams& p,
                              Shared& shared) {
  const bool blocked = is_blocked(p.scaling), mx = is_mx(p.scaling);
  Floats<kPatch> scale;
  const auto take_scales = [&](int side, int along, int across) {
    const float* line = &shared.scale[side][mx ? along * kPatch / 32 : 0][across * kPatch];
#pragma unroll
    for (int i = 0; i < kPatch; ++i) scale[i] = line[i];
  };
  if (blocked) {
    find_block_scales<T>(patch, at, p, shared);
    take_scales(0, at.x, at.y);
  } else {
    const float one = tensor_scale(at, p);
    for (float& each : scale.values) each = one;
  }

  Patch<uint8_t> bytes;
  encode(p.format, bytes, [&](int i, int j) { return patch[i][j] * scale[i]; });
  if (p.data) p.padded.of(p.data).store(at.row, at.column, bytes);
  if (!p.data_t) return;
  if (blocked && !is_square(p.scaling)) {
    take_scales(1, at.y, at.x);
    encode(p.format, bytes, [&](int j, int i) { return patch[i][j] * scale[j]; });
  } else {
    transpose(bytes);  // a value has the same scale both ways
  }
  shared.transposed.store(at, bytes, Extent{p.padded.n, p.padded.m}.of(p.data_t));
}

// The whole block calls this. `shared` may be used again after the next barrier.
template <class T>
TE_DEVICE void drain_patch(Patch<T>& patch, const Place& at, const SinkParams& p, Shared& shared) {
  const auto [m, n] = p.extent;
  if (!TE_LIKELY(at.row + kPatch <= m && at.column + kPatch <= n)) {
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      patch[i].keep(0, at.row + i < m ? Row<T>::clamp(n - at.column) : 0);
    }
  }
  if (p.out) p.extent.of(static_cast<T*>(p.out)).store(at.row, at.column, patch);
  if (p.partial_sums) sum_tile_columns<T>(patch, at, p, shared);
  float amax[1] = {p.amax ? Magnitudes<T>::of_patch(patch) : 0};
  if (p.scaling != Scaling::kNone) quantize_patch<T>(patch, at, p, shared);
  if (p.amax) {
    reduce_team(amax, kTileThreads, shared.waves, Amax{});
    if (threadIdx.x == 0) atomic_max(reinterpret_cast<uint32_t*>(p.amax), bits_of(amax[0]));
  }
}

}  // namespace sink_detail

// The base of producers. One with two parts fills two patches at once, half the width apart.
template <class T, int kBlocksFor16Bits = 3, int kPartsAtOnce = 1>
struct ProducerOf {
  using Type = T;
  static constexpr int kResidentBlocks = kBlocksFor16Bits - (sizeof(T) > 2), kParts = kPartsAtOnce;
};

template <class Producer>
TE_DEVICE void drain_tile(const Producer& producer, const SinkParams& p, unsigned tile) {
  using T = typename Producer::Type;
  __shared__ sink_detail::Shared shared;
  const unsigned across = tiles_over(p.extent.n) / Producer::kParts;
  const unsigned y = tile / across, x = tile % across;
  Patch<T> patch;
  if constexpr (Producer::kParts == 1) {
    producer.fill(Place(y, x), p.extent, patch);
    sink_detail::drain_patch<T>(patch, Place(y, x), p, shared);
  } else {
    Patch<T> second;
    producer.fill(Place(y, x), p.extent, patch, second);
#pragma unroll 1
    for (unsigned part = 0; part < 2; ++part) {
      sink_detail::drain_patch<T>(patch, Place(y, TE_AFRESH(x) + part * TE_AFRESH(across)),
                                  TE_AFRESH_ARGUMENT(p), shared);
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kPatch; ++i) patch[i] = second[i];
    }
  }
}

template <class Producer>
struct DrainParams {
  Producer producer;
  SinkParams sink;
};

template <class Producer>
TE_KERNEL(kTileThreads, Producer::kResidentBlocks)
void drain_kernel(TE_PARAMS DrainParams<Producer> p) {
  drain_tile(p.producer, p.sink, block_number(p.sink.backwards));
}

// Under current scaling the producer runs twice, which moves no more bytes than storing its result.
// Once is enough if the caller has `measured` the amax.
template <class Producer>
void drain(const Producer& producer, const Sink& sink, const Queue& queue, bool measured = false) {
  SinkParams params = checked_params(sink);
  const auto pass = [&](const SinkParams& p) {
    run(drain_kernel<Producer>, p.tiles() / Producer::kParts, kTileThreads, queue, {producer, p});
  };
  if (sink.scaling == Scaling::kCurrent) {
    const SinkParams measure = measuring_pass(params);
    if (!measured) zero_async(measure.amax, sizeof(float), queue), pass(measure);
  }
  pass(params);
  finish_column_sum(sink, queue);
}

}  // namespace te
