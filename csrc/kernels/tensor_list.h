// What the kernels share that serve a list of flat tensors in one launch.
//
// The list travels in the kernel's argument, so nothing is copied to the device, and a graph can
// capture it. Dtypes are chosen at run time: the branches are uniform, memory is the limit, and one
// kernel then serves every mix.
#pragma once

#include "kernels/pack.h"
#include "kernels/scaling.h"

namespace te {

// A thread moves a run of values at once, a block a round, and a block's share is a chunk.
constexpr int kListThreads = 256, kRun = 4, kRound = kListThreads * kRun, kChunk = 4 * kRound;

// A thread's run: from value `at` of the chunk that begins at `start` and has `end` values.
struct RunPlace {
  int64_t start;
  int at, end;
};

// Calls `visit` with each of this thread's runs in a chunk of a tensor of `size` values.
template <class Visit>
TE_DEVICE void for_each_run(int64_t chunk, int64_t size, Visit&& visit) {
  const int64_t start = chunk * kChunk;
  const int end = size - start < kChunk ? int(size - start) : kChunk;
#pragma unroll 1
  for (int at = threadIdx.x * kRun; at < end; at += kRound) visit(RunPlace{start, at, end});
}

// A flat tensor of float32, float16 or bfloat16, or an absent one.
struct FloatArray {
  using Wide = Pack<float, kRun>;
  using Narrow = Pack<Bfloat, kRun>;

  void* data;
  DType dtype;

  static FloatArray of(const Tensor& tensor) { return {tensor.data, tensor.dtype}; }

  // Apart from `values_of`, so that a thread can start all its loads before it waits for one.
  TE_DEVICE Wide fetch(const RunPlace& place) const {
    if (dtype == DType::kFloat32) return Wide::load(from<float>(place), place.at, place.end);
    const Narrow bits = fetch_narrow(place);
    return {{bits.words[0], bits.words[1]}};
  }

  TE_DEVICE Floats<kRun> values_of(const Wide& fetched) const {
    if (dtype == DType::kFloat32) return widen<float>(fetched);
    return dtype == DType::kFloat16 ? widen<Half>(fetched) : widen<Bfloat>(fetched);
  }

  TE_DEVICE void store(const RunPlace& place, const Floats<kRun>& x) const {
    if (dtype == DType::kFloat32) {
      return Wide::rounded(x).store(from<float>(place), place.at, place.end);
    }
    const auto halves = Pack<Half, kRun>::rounded(x);
    store_narrow(place, dtype == DType::kFloat16 ? Narrow{{halves.words[0], halves.words[1]}}
                                                 : Narrow::rounded(x));
  }

  TE_DEVICE Narrow fetch_narrow(const RunPlace& place) const {
    return Narrow::load(from<Bfloat>(place), place.at, place.end);
  }

  TE_DEVICE void store_narrow(const RunPlace& place, const Narrow& bits) const {
    bits.store(from<Bfloat>(place), place.at, place.end);
  }

 private:
  template <class T>
  TE_DEVICE T* from(const RunPlace& place) const {
    return static_cast<T*>(data) + place.start;
  }

  template <class T>
  TE_DEVICE static Floats<kRun> widen(const Wide& fetched) {
    Pack<T, kRun> pack;
#pragma unroll
    for (int i = 0; i < pack.kWords; ++i) pack.words[i] = fetched.words[i];
    return {{pack[0], pack[1], pack[2], pack[3]}};
  }
};

// As many items as fit in a kernel's argument. Each has a range of the grid's blocks.
template <class Item, class Options>
struct List {
  static constexpr int kMost = (4096 - 16 - sizeof(Options)) / (sizeof(Item) + sizeof(uint32_t));

  Options options;
  int count;
  uint32_t first_blocks[kMost];
  Item items[kMost];

  // This block's item. `block` becomes its number among that item's blocks.
  TE_DEVICE const Item& mine(int64_t& block) const {
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (first_blocks[middle] <= blockIdx.x) {
        low = middle;
      } else {
        high = middle;
      }
    }
    block = blockIdx.x - first_blocks[low];
    return items[low];
  }
};

// In as few launches as will hold them. `Item::of` describes an op, and `blocks` sizes its range.
template <class Item, class Options, class Op>
void run_list(void (*kernel)(List<Item, Options>), const std::vector<Op>& all,
              const Options& options, const Queue& queue) {
  constexpr int64_t kMostBlocks = (int64_t{1} << 32) / kListThreads - 1;
  List<Item, Options> list{options};
  int64_t blocks = 0;
  for (const Op& op : all) {
    const Item item = Item::of(op);
    if (item.blocks() == 0) continue;
    if (list.count == list.kMost || blocks + item.blocks() > kMostBlocks) {
      run(kernel, blocks, kListThreads, queue, list);
      list.count = blocks = 0;
    }
    list.first_blocks[list.count] = blocks;
    list.items[list.count++] = item;
    blocks += item.blocks();
  }
  run(kernel, blocks, kListThreads, queue, list);
}

// The base of an item that gives a block to each chunk.
struct Chunked {
  int64_t size;
  int64_t blocks() const { return ceil_div(size, kChunk); }
};

}  // namespace te
