// Rotary position embedding. A block takes one token, so that its heads share the sines.

#include <algorithm>

#include "kernels/pack.h"
#include "kernels/scaling.h"

namespace te {
namespace {

constexpr int kRopeThreads = 128, kLongestRotation = 2048;
constexpr int kUsualRotation = 256;  // a table for the longest would leave few blocks room in LDS

struct Strides {
  int64_t outer, inner, group, head;

  static Strides of(const Tensor& t) {
    return {t.strides[0], t.strides[1], t.strides[2], t.strides[3]};
  }
};

struct Rotation {
  const float* angles;
  const int64_t* positions;
  int64_t length;
  unsigned inner;
  int d, r;
  bool batch_first, interleaved, transposed;
};

template <class T>
struct RopeParams : Rotation {
  const T* x;
  T* out;
  Strides x_strides, out_strides;
  int groups, heads;
};

// The values go from `packed` to q, k and v, or the other way if the rotation is transposed.
template <class T>
struct PackedParams : Rotation {
  T *packed, *q, *k, *v;
  int groups, q_share, kv_share;  // the heads in a group
};

template <class T>
struct Head {
  const T* x;
  T* out;
  bool turns;
};

// out[i] = x[i] * cosine[i] + x[partner of i] * sine[i], with the sign folded into `sine`.
// Pairs that are r / 2 apart have their second halves from kSecondHalf on, where loads are aligned.
template <int kLength>
struct alignas(16) Table {
  static constexpr int kSecondHalf = kLength / 2;
  float cosine[kLength], sine[kLength];
};

template <class Table>
TE_DEVICE void fill_table(const Rotation& p, int64_t position, Table& table) {
  const bool known = position >= 0 && position < p.length;
  for (int i = threadIdx.x; i < p.r; i += kRopeThreads) {
    const bool leads = p.interleaved ? i % 2 == 0 : i < p.r / 2;
    const int own = p.interleaved || leads ? i : i - p.r / 2 + Table::kSecondHalf;
    const int partner = own ^ (p.interleaved ? 1 : Table::kSecondHalf);
    float sine, cosine;
    sincosf(known ? p.angles[position * p.r + i] : float_of(kNanBits), &sine, &cosine);
    table.cosine[own] = cosine;
    table.sine[p.transposed ? partner : own] = leads ? -sine : sine;
  }
  __syncthreads();
}

// Rotates the pairs that start in one pack. Under `interleaved` both of a pair are in it.
template <class T, class Table>
TE_DEVICE void rotate(const Rotation& p, const Table& table, const Head<T>& head, int column) {
  using P = Pack<T>;
  const int span = p.interleaved ? p.r : p.r / 2;
  const auto turned = [&](const P& own, auto partner, bool second) {
    Floats<P::kSize> y;
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) {
      const int i = second * Table::kSecondHalf + column + j;
      y[j] = own[j] * table.cosine[i] + partner(j) * table.sine[i];
    }
    (head.turns ? P::rounded(y) : own).store(head.out + second * span, column, span);
  };
  const P a = P::load(head.x, column, span);
  if (p.interleaved) return turned(a, [&](int j) { return a[j ^ 1]; }, false);
  const P b = P::load(head.x + span, column, span);
  turned(a, [&](int j) { return b[j]; }, false);
  turned(b, [&](int j) { return a[j]; }, true);
}

// `locate` gives each of the block's token's heads, by its number.
template <class T, int kLength, class Locate>
TE_DEVICE void rotate_token(const Rotation& p, int heads, Locate locate) {
  using P = Pack<T>;
  __shared__ Table<kLength> table;
  const unsigned place = p.batch_first ? blockIdx.x % p.inner : blockIdx.x / p.inner;
  fill_table(p, p.positions ? p.positions[blockIdx.x] : place, table);

  const int turning = ceil_div(p.interleaved ? p.r : p.r / 2, P::kSize);
  const int packs = turning + ceil_div(p.d - p.r, P::kSize);
  for (int item = threadIdx.x; item < heads * packs; item += kRopeThreads) {
    const int pack = item % packs;
    const Head<T> head = locate(item / packs);
    if (pack < turning) {
      rotate(p, table, head, pack * P::kSize);
    } else {
      const int column = (pack - turning) * P::kSize;
      P::load(head.x + p.r, column, p.d - p.r).store(head.out + p.r, column, p.d - p.r);
    }
  }
}

template <class T, int kLength>
TE_KERNEL(kRopeThreads, 7)
void rope_kernel(TE_PARAMS RopeParams<T> p) {
  const int64_t outer = blockIdx.x / p.inner, inner = blockIdx.x % p.inner;
  rotate_token<T, kLength>(p, p.groups * p.heads, [&](int number) {
    const int head = number % p.heads, group = number / p.heads;
    const auto offset = [&](const Strides& s) {
      return outer * s.outer + inner * s.inner + group * s.group + head * s.head;
    };
    return Head<T>{p.x + offset(p.x_strides), p.out + offset(p.out_strides), true};
  });
}

template <class T, int kLength>
TE_KERNEL(kRopeThreads, 7)
void packed_rope_kernel(TE_PARAMS PackedParams<T> p) {
  const int first_value = p.q_share + p.kv_share, in_group = first_value + p.kv_share;
  const int64_t token = int64_t(blockIdx.x) * p.groups * p.d;
  // By value: a choice between references would keep what they refer to in AMD's scratch memory.
  const auto either = [](bool first, auto a, auto b) { return first ? a : b; };
  rotate_token<T, kLength>(p, p.groups * in_group, [&](int number) {
    const int head = number % in_group, group = number / in_group;
    const bool is_query = head < p.q_share, turns = head < first_value;
    const int share = either(is_query, p.q_share, p.kv_share);
    const int own =
        group * share + head - either(is_query, 0, either(turns, p.q_share, first_value));
    T* const part = either(is_query, p.q, either(turns, p.k, p.v)) + token * share + own * p.d;
    T* const whole = p.packed + token * in_group + number * p.d;
    return p.transposed ? Head<T>{part, whole, turns} : Head<T>{whole, part, turns};
  });
}

template <class Op>
Rotation checked_rotation(const Op& a, int64_t token_width, bool transposed) {
  TE_REQUIRE(a.r % 2 == 0 && a.r <= std::min<int64_t>(a.d, kLongestRotation), "angles has width ",
             a.r, ", expected an even one of at most the head size ", a.d, " and ",
             kLongestRotation);
  const int64_t tokens = a.batch_first ? a.inner : a.outer;
  TE_REQUIRE(a.positions || a.r == 0 || tokens <= a.length, "angles has ", a.length,
             " rows, but the sequence has ", tokens, " tokens");
  TE_REQUIRE(token_width < 1 << 30, "one token has over 2^30 values");
  const Tensor &angles = a.angles, &positions = a.positions;
  return {angles.as<float>(), positions.as<int64_t>(), a.length,      unsigned(a.inner), int(a.d),
          int(a.r),           a.batch_first,           a.interleaved, transposed};
}

template <class Op>
void rotate_packed(const Op& a, bool transposed, const Queue& queue) {
  const Rotation rotation = checked_rotation(a, a.width, transposed);
  TE_REQUIRE(a.tokens == a.outer * a.inner && a.width == (a.q_heads + 2 * a.kv_heads) * a.d,
             "packed has shape ", a.packed.shape_text(), ", expected the values of q ",
             a.q.shape_text(), " and of k and v ", a.k.shape_text());
  TE_REQUIRE(a.groups > 0 && a.q_heads % a.groups == 0 && a.kv_heads % a.groups == 0, "groups is ",
             a.groups, ", expected a divisor of ", a.q_heads, " and ", a.kv_heads, " heads");
  with_type(a.dtype, [&](auto type) {
    using T = decltype(type);
    const auto data = [](const Tensor& tensor) { return tensor.as<T>(); };
    const PackedParams<T> p{rotation,
                            data(a.packed),
                            data(a.q),
                            data(a.k),
                            data(a.v),
                            int(a.groups),
                            int(a.q_heads / a.groups),
                            int(a.kv_heads / a.groups)};
    const bool usual = a.r <= kUsualRotation;
    run(usual ? packed_rope_kernel<T, kUsualRotation> : packed_rope_kernel<T, kLongestRotation>,
        a.tokens, kRopeThreads, queue, p);
  });
}

}  // namespace

void launch(const Rope& a, const Queue& queue) {
  const Rotation rotation = checked_rotation(a, a.groups * a.heads * a.d, a.transposed);
  with_type(a.dtype, [&](auto type) {
    using T = decltype(type);
    const RopeParams<T> p{rotation,           a.x.as<T>(),   a.out.as<T>(), Strides::of(a.x),
                          Strides::of(a.out), int(a.groups), int(a.heads)};
    const bool usual = a.r <= kUsualRotation;
    run(usual ? rope_kernel<T, kUsualRotation> : rope_kernel<T, kLongestRotation>,
        a.outer * a.inner, kRopeThreads, queue, p);
  });
}

void launch(const SplitRope& a, const Queue& queue) { rotate_packed(a, false, queue); }

void launch(const JoinRope& a, const Queue& queue) { rotate_packed(a, true, queue); }

}  // namespace te
