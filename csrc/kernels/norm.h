// How the norm and softmax kernels spread rows over threads.
//
// A team of threads shares a row. Each thread keeps its first few packs in registers and reads any
// further ones again, from the cache. Packs start at 16-byte addresses, not at column 0, so a row
// of any width and alignment moves in whole packs, but for its two ends.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "kernels/sink.h"

namespace te {

constexpr int kLargestTeam = 512, kSmallestNormBlock = 256;

struct TeamShape {
  int size;       // threads that share a row
  int per_block;  // teams

  // For threads that keep `held` packs in registers. `norm_teams` in _op_table.py follows this.
  template <class T>
  static TeamShape of(const Tensor& x, int64_t n, int held) {
    const bool aligned = (reinterpret_cast<uintptr_t>(x.data) | n * sizeof(T)) % 16 == 0;
    const int64_t packs = ceil_div(n, Pack<T>::kSize) + !aligned;
    const int wanted = std::min<int64_t>(ceil_div(packs, held), kLargestTeam);
    int size = 1;
    while (size < wanted) size += std::min(size, kLargestWave);
    return {size, std::max(1, kSmallestNormBlock / size)};
  }

  int threads() const { return size * per_block; }
};

// A thread's place in its team.
template <class T>
struct Member {
  static constexpr int kSize = Pack<T>::kSize;
  int64_t team;
  int lane, lanes;

  TE_DEVICE explicit Member(const TeamShape& shape, bool backwards = false)
      : team(int64_t(block_number(backwards)) * shape.per_block + threadIdx.x / shape.size),
        lane(threadIdx.x % shape.size),
        lanes(shape.size) {}

  // The first column of this thread's first pack in `row`. It may be negative.
  TE_DEVICE int first_column(const T* row) const {
    return lane * kSize - int(reinterpret_cast<uintptr_t>(row) % 16 / sizeof(T));
  }
  TE_DEVICE int step() const { return lanes * kSize; }
};

// What is known about a launch's rows, from the least to the most.
enum class Rows {
  kAny,
  kWhole,  // they are made of whole, aligned packs
  kHeld,   // and they fit in a team's registers
};

template <class T>
Rows kind_of_rows(int64_t n, int held, std::initializer_list<const Tensor*> tensors) {
  uintptr_t bits = n * sizeof(T);
  for (const Tensor* each : tensors) bits |= reinterpret_cast<uintptr_t>(each->data);
  if (bits % 16) return Rows::kAny;
  return n > held * kLargestTeam * Pack<T>::kSize ? Rows::kWhole : Rows::kHeld;
}

// With whole packs an access needs no branch. Loads then go out together, not one after the other.
template <class T, Rows kRows>
struct RowAccess {
  TE_DEVICE static int first_column(const Member<T>& me, const T* row) {
    return kRows == Rows::kAny ? me.first_column(row) : me.lane * Pack<T>::kSize;
  }

  TE_DEVICE static Pack<T> load(const T* row, int column, int n) {
    if constexpr (kRows == Rows::kAny) return Pack<T>::load(row, column, n);
    return column < n ? Pack<T>::load_whole(row + column) : Pack<T>{};
  }

  TE_DEVICE static void store(const Pack<T>& pack, T* row, int column, int n) {
    if constexpr (kRows == Rows::kAny) return pack.store(row, column, n);
    if (column < n) pack.store_whole(row + column);
  }

  // Calls `function` for a thread's columns from `first` on, which lie past the packs that it
  // holds.
  template <class Function>
  TE_DEVICE static void for_the_rest(const Member<T>& me, int first, int n, Function function) {
    if constexpr (kRows != Rows::kHeld) {
#pragma unroll 1
      for (int column = first; column < n; column += me.step()) function(column);
    }
  }
};

inline void check_norm_width(int64_t n) {
  TE_REQUIRE(n > 0 && n < 1 << 30, "x has width ", n, ", expected 1 to 2^30");
}

}  // namespace te
