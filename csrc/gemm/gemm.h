// The `gemm` op: out[m, n] = A[m, k] @ B[n, k].T + bias + addend.
#pragma once

#include <array>

#include "ops.h"

namespace te {

constexpr int kGemmAlgorithms = 8;  // how far down the heuristic's list a caller can go

// How the library is to compute an op.
struct GemmChoice {
  int64_t algorithm = 0;   // a place in the heuristic's list, so never one for another problem
  int64_t mx_mode = 0;     // the library's scale mode for the order that MX scales have been put in
  bool only_plan = false;  // find an algorithm or throw Unsupported, and touch no memory
};

// `gemm` with a choice, and with a bias that may be float32 whatever `out` is.
struct GemmWith : Gemm, GemmChoice {
  static constexpr const char* kName = "gemm_with";
  static constexpr int kOperands = Gemm::kOperands + 2;

  template <class Visitor>
  void visit(Visitor&& visitor) {
    Gemm::visit(visitor);
    visitor("algorithm", algorithm);
    visitor("mx_mode", mx_mode);
  }
  void check();
};

// The checks of `gemm` alone, for a caller that is about to take the operands apart.
struct CheckGemm : Gemm {
  static constexpr const char* kName = "check_gemm";
};

// A `gemm` for each group of rows, with one scale or none. It waits for the queue, since the
// library needs the sizes on the host. Group i has the rows from bounds[i, 0] to bounds[i, 1].
//
// `b` holds a matrix for each group, whose scale starts a row of 4 in `b_scale_inv`, and rows of no
// group become zeros. Or, with `a_transposed`, `out` holds a matrix for each group: the product of
// its rows of `a` and `b`.
struct GroupedGemm : Gemm {
  static constexpr const char* kName = "grouped_gemm";
  Tensor bounds;
  Tensor transposes;  // for FP8 with `a_transposed`: as many bytes as `a` and `b`, and 256 more
  int64_t groups = kUnknownSize;

  template <class Visitor>
  void visit(Visitor&& visitor) {
    Gemm::visit(visitor);
    visitor("bounds", bounds);
    visitor("transposes", transposes);
  }
  void check();
};

void launch(const GroupedGemm& op, const Queue& queue);
void launch(const GemmWith& op, const Queue& queue);
void launch(const CheckGemm& op, const Queue& queue);

inline bool is_scaled(const Gemm& op) { return op.a_scaling != Scaling::kNone; }

// A build has one definition of the rest: the BLASLt adapter, or the host loop.

// Computes an op whose operands have been checked and whose `out` is not empty. `k` may be zero.
void multiply(const Gemm& op, int64_t k, const GemmChoice& choice, const Queue& queue);

extern const char* const kBlasName;  // "hipBLASLt", "cuBLASLt" or "host loop"

// Of the library that is loaded. hipBLASLt tells only if there is a GPU; with none, this is the
// version of the headers. The host loop has none, and gives zeros.
std::array<int, 3> blas_version(const Queue& queue);

// Does what the first GEMM on a device has to, and could not in a graph capture.
void prepare_blas(const Queue& queue);

// Copies a dense tensor to the host, once the queue has reached this point.
void read_back(void* destination, const Tensor& tensor, const Queue& queue);

// Whether the stream is recording a graph, so that no result can be read back.
bool is_capturing(const Queue& queue);

}  // namespace te
