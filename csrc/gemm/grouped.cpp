// A GEMM for each group of rows.

#include <array>
#include <vector>

#include "gemm/gemm.h"
#include "kernels/scaling.h"
#include "platform/runtime.h"

namespace te {
namespace {

constexpr int64_t kScratchAlignment = 256;
constexpr int64_t kScaleStride = 4;  // cuBLASLt wants the address of a scale aligned to 16 bytes

// Some rows of a dense matrix. It must outlive the tensors that it gives.
class Rows {
 public:
  Rows(const Tensor& whole, int64_t first, int64_t count, int64_t width)
      : data_(whole.as<char>() + first * width * size_of(whole.dtype)),
        dtype_(whole.dtype),
        sizes_{count, width, 1} {}

  Tensor tensor() const { return {data_, &sizes_[0], &sizes_[1], 2, dtype_}; }

  void fill_with_zeros(const Queue& queue) const {
    const int64_t bytes = tensor().elements() * size_of(dtype_);
    if (bytes) te::fill_with_zeros(data_, bytes, queue);
  }

 private:
  void* data_;
  DType dtype_;
  std::array<int64_t, 3> sizes_;  // the shape, and from the second on the strides
};

// `op` with these operands, and with the sizes that follow from them.
void multiply_part(const Gemm& op, const Rows& a, const Rows& b, const Rows& out,
                   const Queue& queue) {
  Gemm part = op;
  part.a = a.tensor(), part.b = b.tensor(), part.out = out.tensor();
  part.a_rows = part.a_columns = part.b_rows = part.b_columns = part.m = part.n = kUnknownSize;
  part.check();
  launch(part, queue);
}

void multiply_rows(const GroupedGemm& op, int64_t group, int64_t first, int64_t count,
                   const Queue& queue) {
  const int64_t b_rows = op.b_rows / op.groups;
  const Rows scale(op.b_scale_inv, op.b_scale_inv ? group * kScaleStride : 0, 1, 1);
  Gemm one = op;
  if (op.b_scale_inv) one.b_scale_inv = scale.tensor();
  multiply_part(one, {op.a, first, count, op.a_columns},
                {op.b, group * b_rows, b_rows, op.b_columns}, {op.out, first, count, op.n}, queue);
}

// Into the scratch space, from a byte on.
Rows transposed(const GroupedGemm& op, const Rows& rows, int64_t start, const Queue& queue) {
  Transpose transpose;
  transpose.data = rows.tensor();
  Tensor room = op.transposes;
  TE_REQUIRE(room && start + transpose.data.elements() <= room.elements(), "transposes is short");
  room.data = room.as<char>() + start;
  const Rows result(room, 0, transpose.data.shape[1], transpose.data.shape[0]);
  transpose.data_t = result.tensor();
  transpose.check();
  launch(transpose, queue);
  return result;
}

void sum_over_rows(const GroupedGemm& op, int64_t group, int64_t first, int64_t count,
                   const Queue& queue) {
  const Rows a(op.a, first, count, op.a_columns), b(op.b, first, count, op.b_columns);
  const Rows out(op.out, group * op.a_columns, op.a_columns, op.n);
  if (count == 0) return out.fill_with_zeros(queue);
  if (!is_scaled(op)) return multiply_part(op, a, b, out, queue);
  Gemm one = op;
  one.a_transposed = one.b_transposed = false;
  const int64_t b_start = round_up(count * op.a_columns, kScratchAlignment);
  multiply_part(one, transposed(op, a, 0, queue), transposed(op, b, b_start, queue), out, queue);
}

}  // namespace

void GroupedGemm::check() {
  Gemm::check();
  Expect("bounds", bounds, false).dtype(DType::kInt32).dense().shape("groups 2", groups, 2);
  Expect("transposes", transposes, true).dtype(DType::kUint8).dense();
  TE_REQUIRE(groups > 0 && !bias && !addend && !accumulate && !is_blocked(a_scaling),
             "it needs a group, and takes no bias, nothing to add to and no block scales");
  if (a_transposed) {
    TE_REQUIRE(b_transposed, "a_transposed needs b_transposed");
    Expect("b", b, false).shape("rows n", a_rows, n);
    Expect("out", out, false).shape("groups k n", groups, a_columns, n);
  } else {
    TE_REQUIRE(b.rank == 3 && b.shape[0] == groups, "b has shape ", b.shape_text(), ", expected ",
               groups, " matrices");
    Expect("out", out, false).shape("rows n", a_rows, n);
    Expect("b_scale_inv", b_scale_inv, true).shape("groups 4", groups, kScaleStride);
  }
}

void launch(const GroupedGemm& op, const Queue& queue) {
  std::vector<std::array<int32_t, 2>> bounds(op.groups);
  read_back(bounds.data(), op.bounds, queue);
  const int64_t begin = bounds[0][0];
  int64_t end = begin;
  for (const auto& [first, last] : bounds) {
    TE_REQUIRE(first >= 0 && first == end && first <= last && last <= op.a_rows,
               "a group has rows ", first, " to ", last, ", expected groups that adjoin within ",
               op.a_rows, " rows");
    end = last;
  }
  if (op.out.elements() == 0) return;
  for (int64_t group = 0; group < op.groups; ++group) {
    const auto [first, last] = bounds[group];
    (op.a_transposed ? sum_over_rows : multiply_rows)(op, group, first, last - first, queue);
  }
  if (op.a_transposed) return;
  Rows(op.out, 0, begin, op.n).fill_with_zeros(queue);
  Rows(op.out, end, op.m - end, op.n).fill_with_zeros(queue);
}

}  // namespace te
