// The GEMM of the host platform: a plain loop over operands that are widened to float32 first.

#include <cstring>
#include <vector>

#include "gemm/gemm.h"
#include "kernels/scaling.h"

namespace te {
namespace {

float load(const Tensor& tensor, int64_t index) {
  if (tensor.dtype == DType::kFloat32) return tensor.as<float>()[index];
  const uint16_t bits = tensor.as<uint16_t>()[index];
  return tensor.dtype == DType::kFloat16 ? half_to_float(bits) : bfloat_to_float(bits);
}

void store(const Tensor& tensor, int64_t index, float value) {
  if (tensor.dtype == DType::kFloat32) {
    tensor.as<float>()[index] = value;
  } else {
    const bool half = tensor.dtype == DType::kFloat16;
    tensor.as<uint16_t>()[index] = half ? float_to_half(value) : float_to_bfloat(value);
  }
}

// One side of the product, as [rows, k].
struct Operand {
  const Tensor &data, &scale_inv;
  bool transposed;
  Scaling scaling;
  Fp8 format;
  int64_t rows, k;

  float scale(int64_t row, int64_t column) const {
    if (!is_blocked(scaling)) return *scale_inv.as<float>();
    const int64_t i = ScaleLayout(scaling, rows, k).index(row, column / block_length(scaling));
    return is_mx(scaling) ? mx_scale_inv(scale_inv.as<uint8_t>()[i]) : scale_inv.as<float>()[i];
  }

  float value(int64_t row, int64_t column) const {
    const int64_t i = transposed ? column * rows + row : row * k + column;
    if (scaling == Scaling::kNone) return load(data, i);
    return decode_fp8(data.as<uint8_t>()[i], format) * scale(row, column);
  }

  std::vector<float> widen() const {
    std::vector<float> values(rows * k);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < k; ++column) values[row * k + column] = value(row, column);
    }
    return values;
  }
};

float dot(const float* a, const float* b, int64_t k) {
  constexpr int kLanes = 8;  // independent sums, which the compiler may vectorize
  float sums[kLanes] = {}, total = 0;
  int64_t i = 0;
  for (; i + kLanes <= k; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  for (; i < k; ++i) total += a[i] * b[i];
  for (const float sum : sums) total += sum;
  return total;
}

}  // namespace

const char* const kBlasName = "host loop";

std::array<int, 3> blas_version(const Queue&) { return {}; }

bool is_capturing(const Queue&) { return false; }

void prepare_blas(const Queue&) {}

void read_back(void* destination, const Tensor& tensor, const Queue&) {
  std::memcpy(destination, tensor.data, tensor.elements() * size_of(tensor.dtype));
}

void multiply(const Gemm& op, int64_t k, const GemmChoice& choice, const Queue&) {
  if (choice.algorithm || choice.mx_mode) throw Unsupported("it has one way to do things");
  if (choice.only_plan) return;
  const auto a =
      Operand{op.a, op.a_scale_inv, op.a_transposed, op.a_scaling, op.a_format, op.m, k}.widen();
  const auto b =
      Operand{op.b, op.b_scale_inv, op.b_transposed, op.b_scaling, op.b_format, op.n, k}.widen();
  const Tensor& addend = op.accumulate ? op.out : op.addend;
  for (int64_t row = 0; row < op.m; ++row) {
    for (int64_t column = 0; column < op.n; ++column) {
      float total = dot(a.data() + row * k, b.data() + column * k, k);
      if (op.bias) total += load(op.bias, column);
      if (addend) total += load(addend, row * op.n + column);
      store(op.out, row * op.n + column, total);
    }
  }
}

}  // namespace te
