// The gradients of LayerNorm and RMSNorm. See norm.h for the layout.
//
// Team t takes rows t, t + teams, ... and sums their dgamma and dbeta, in registers for the packs
// that it holds. If `teams` is a multiple of 8, all its rows have one alignment. It starts from the
// last, where the kernel before ended: see block_number.

#include "kernels/norm.h"

namespace te {
namespace {

template <class T>
struct Params {
  const T *dy, *x, *residual, *gamma;
  const float *mean, *rstd;
  T* dx;
  float* team_sums;
  int64_t m, teams, last_top;
  int n;
  float gamma_offset;
  TeamShape shape;
};

// A thread's share of dgamma, and of dbeta for LayerNorm, for one pack of columns.
template <int N, bool kCentered>
struct ParameterSums {
  static constexpr int kSums = 1 + kCentered;
  Floats<N> sums[kSums];

  template <class T>
  TE_DEVICE void store(const Params<T>& p, int64_t team, int column, int n) const {
#pragma unroll
    for (int k = 0; k < kSums; ++k) {
      Pack<float, N>::rounded(sums[k]).store(p.team_sums + (k * p.teams + team) * p.n, column, n);
    }
  }

  template <class T>
  TE_DEVICE void load(const Params<T>& p, int64_t team, int column, int n) {
#pragma unroll
    for (int k = 0; k < kSums; ++k) {
      const auto pack = Pack<float, N>::load(p.team_sums + (k * p.teams + team) * p.n, column, n);
#pragma unroll
      for (int j = 0; j < N; ++j) sums[k][j] = pack[j];
    }
  }
};

// LayerNorm has twice the sums to keep, and rows that are all held come two at a time.
constexpr int packs_held(bool centered, Rows rows) {
  return centered || rows == Rows::kHeld ? 2 : 4;
}

// What a thread holds of one row.
template <class T, Rows kRows, int kHeld>
struct HeldRow {
  Pack<T> dy[kHeld], x[kHeld];
  float mean, rstd;

  TE_DEVICE HeldRow(const Params<T>& p, bool centered, int64_t row, int first, int step, int n) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      dy[i] = RowAccess<T, kRows>::load(p.dy + row * p.n, first + i * step, n);
      x[i] = RowAccess<T, kRows>::load(p.x + row * p.n, first + i * step, n);
    }
    mean = centered && n ? p.mean[row] : 0, rstd = n ? p.rstd[row] : 0;
  }
};

template <class T, bool kCentered, Rows kRows>
TE_KERNEL(kLargestTeam, 1)
void norm_backward_kernel(TE_PARAMS Params<T> p) {
  constexpr int kHeld = packs_held(kCentered, kRows);
  constexpr bool kAllHeld = kRows == Rows::kHeld;
  using P = Pack<T>;
  using Row = RowAccess<T, kRows>;
  using Sums = ParameterSums<P::kSize, kCentered>;
  __shared__ float waves[2][Sums::kSums][kMostWaves];  // rows take turns, which saves a barrier
  const Member<T> me(p.shape);
  const int team_n = me.team < p.teams ? p.n : 0;
  const int first = Row::first_column(me, p.x + me.team * p.n), rest = first + kHeld * me.step();
  // A team with no row still meets the barriers.
  const auto width_of = [&](int64_t row) { return row < p.m ? team_n : 0; };
  const auto fetch = [&](int64_t row, int n) {
    return HeldRow<T, kRows, kHeld>(p, kCentered, row, first, me.step(), n);
  };

  Sums held_sums[kHeld] = {};
  Row::for_the_rest(me, rest, team_n, [&](int at) { Sums{}.store(p, me.team, at, team_n); });
  P held_gamma[kHeld] = {};
#pragma unroll
  for (int i = 0; i < kHeld && kAllHeld; ++i) {
    held_gamma[i] = Row::load(p.gamma, first + i * me.step(), team_n);
  }
  auto next = fetch(p.last_top + me.team, kAllHeld ? width_of(p.last_top + me.team) : 0);

  int turn = 0;
#pragma unroll 1
  for (int64_t top = p.last_top; top >= 0; top -= p.teams, turn ^= 1) {
    const int64_t row = top + me.team, start = row * p.n;
    const int n = width_of(row);
    const auto held = kAllHeld ? next : fetch(row, n);
    P held_residual[kHeld] = {};
    const auto fetch_residual = [&] {
      if (!p.residual) return;
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        held_residual[i] = Row::load(p.residual + start, first + i * me.step(), n);
      }
    };
    // While this row is reduced and written, the memory can fetch the next: into registers if there
    // is room, else into the cache.
    if constexpr (kAllHeld) {
      fetch_residual();
      next = fetch(top ? row - p.teams : row, top ? team_n : 0);
    } else {
      const int ahead = first < 0 ? first + me.step() : first;
#pragma unroll 1
      for (int column = ahead; column < team_n && top > 0; column += me.step()) {
        prefetch(p.dy + start - p.teams * p.n + column);
        prefetch(p.x + start - p.teams * p.n + column);
      }
#pragma unroll 1
      for (int column = ahead; column < n && p.residual; column += me.step()) {
        prefetch(p.residual + start + column);  // which is not read until the sums are made
      }
    }
    const auto gamma_of = [&](int i) {
      return kAllHeld ? held_gamma[i] : Row::load(p.gamma, first + i * me.step(), n);
    };

    // The means of g * x_hat and of g, for g = dy * gamma. Outside the row dy reads as zero.
    float means[Sums::kSums] = {};
    const auto accumulate = [&](const P& dy, const P& x, const P& gamma, Sums& parameters) {
#pragma unroll
      for (int j = 0; j < P::kSize; ++j) {
        const float x_hat = (x[j] - held.mean) * held.rstd, g = dy[j] * (gamma[j] + p.gamma_offset);
        means[0] += g * x_hat, parameters.sums[0][j] += dy[j] * x_hat;
        if constexpr (kCentered) means[1] += g, parameters.sums[1][j] += dy[j];
      }
    };
    Row::for_the_rest(me, rest, n, [&](int column) {
      Sums sums;
      sums.load(p, me.team, column, n);
      accumulate(Row::load(p.dy + start, column, n), Row::load(p.x + start, column, n),
                 Row::load(p.gamma, column, n), sums);
      sums.store(p, me.team, column, n);
    });
#pragma unroll
    for (int i = 0; i < kHeld; ++i) accumulate(held.dy[i], held.x[i], gamma_of(i), held_sums[i]);
    if constexpr (!kAllHeld) fetch_residual();
    reduce_team(means, me.lanes, waves[turn], Sum{});
    for (float& sum : means) sum /= p.n;

    const auto write = [&](const P& dy, const P& x, const P& gamma, const P& residual, int column) {
      Floats<P::kSize> dx;
#pragma unroll
      for (int j = 0; j < P::kSize; ++j) {
        float g = dy[j] * (gamma[j] + p.gamma_offset) - (x[j] - held.mean) * held.rstd * means[0];
        if constexpr (kCentered) g -= means[1];
        dx[j] = fmaf(g, held.rstd, 0);  // a plain product would be fused with the sum below
      }
      const P own = P::rounded(dx);
      Row::store(p.residual ? add(own, residual) : own, p.dx + start, column, n);
    };
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      write(held.dy[i], held.x[i], gamma_of(i), held_residual[i], first + i * me.step());
    }
    Row::for_the_rest(me, rest, n, [&](int column) {
      const P residual = p.residual ? Row::load(p.residual + start, column, n) : P{};
      write(Row::load(p.dy + start, column, n), Row::load(p.x + start, column, n),
            Row::load(p.gamma, column, n), residual, column);
    });
  }
#pragma unroll
  for (int i = 0; i < kHeld; ++i) held_sums[i].store(p, me.team, first + i * me.step(), team_n);
}

template <class T, bool kCentered>
auto kernel_for(Rows rows) {
  if (rows == Rows::kHeld) return norm_backward_kernel<T, kCentered, Rows::kHeld>;
  if (rows == Rows::kWhole) return norm_backward_kernel<T, kCentered, Rows::kWhole>;
  return norm_backward_kernel<T, kCentered, Rows::kAny>;
}

template <class T>
void differentiate(const NormBackward& a, const Queue& queue) {
  constexpr int kFewest = packs_held(false, Rows::kHeld);
  const Rows rows = kind_of_rows<T>(a.n, kFewest, {&a.dy, &a.x, &a.residual, &a.gamma, &a.out});
  // The teams set the order of the sums, which no address but that of x may change.
  const int held = packs_held(bool(a.mean), kind_of_rows<T>(a.n, kFewest, {&a.x}));
  const TeamShape shape = TeamShape::of<T>(a.x, a.n, held);
  const Params<T> p{a.dy.as<T>(),
                    a.x.as<T>(),
                    a.residual.as<T>(),
                    a.gamma.as<T>(),
                    a.mean.as<float>(),
                    a.rstd.as<float>(),
                    a.out.as<T>(),
                    a.team_sums.as<float>(),
                    a.m,
                    a.teams,
                    std::max<int64_t>(a.m - 1, 0) / a.teams * a.teams,
                    int(a.n),
                    a.zero_centered ? 1.f : 0.f,
                    shape};
  const auto kernel = a.mean ? kernel_for<T, true>(rows) : kernel_for<T, false>(rows);
  run(kernel, ceil_div(a.teams, shape.per_block), shape.threads(), queue, p);
  sum_columns(p.team_sums, a.teams, a.dgamma, queue);
  if (a.dbeta) sum_columns(p.team_sums + a.teams * a.n, a.teams, a.dbeta, queue);
}

}  // namespace

void launch(const NormBackward& a, const Queue& queue) {
  check_norm_width(a.n);
  TE_REQUIRE(a.out, "out is required");
  TE_REQUIRE(bool(a.mean) == bool(a.dbeta), "mean goes with dbeta");
  TE_REQUIRE(a.sums == (a.dbeta ? 2 : 1) && a.teams > 0, "team_sums has shape ",
             a.team_sums.shape_text(), ", expected [", a.dbeta ? 2 : 1, ", 1 or more, ", a.n, "]");
  checked_params(a);
  with_type(a.dtype, [&](auto type) { differentiate<decltype(type)>(a, queue); });
  quantize_out(a, queue);
}

}  // namespace te
