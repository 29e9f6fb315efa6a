// The BLASLt adapter. A ROCm build passes this file through hipify.
//
// The library is column-major, and sees each of our matrices as its transpose. So it computes
// out.T = B @ A.T: its first operand is our `b`, and its second is our `a`.

#include <cublasLt.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <limits>

#include "gemm/gemm.h"
#include "gemm/plan_cache.h"
#include "kernels/scaling.h"
#include "platform/runtime.h"

namespace te {
namespace {

constexpr size_t kCachedPlans = 4096;
constexpr uint32_t kFullAlignment = 256, kFp8Alignment = 16, kMxDepth = 128;

void check(cublasStatus_t status, const char* call) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) throw Unsupported(join(call, ": not supported"));
  throw std::runtime_error(join(call, " failed with status ", int(status)));
}

#define TE_CALL(function, ...) check(function(__VA_ARGS__), #function)

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

template <class Value>
void set(cublasLtMatmulDesc_t matmul, cublasLtMatmulDescAttributes_t name, Value value) {
  TE_CALL(cublasLtMatmulDescSetAttribute, matmul, name, &value, sizeof(value));
}

template <class Value>
void set(cublasLtMatmulPreference_t wish, cublasLtMatmulPreferenceAttributes_t name, Value value) {
  TE_CALL(cublasLtMatmulPreferenceSetAttribute, wish, name, &value, sizeof(value));
}

// The largest power of two, up to `limit`, that divides the address.
uint32_t alignment(const Tensor& tensor, uint32_t limit = kFullAlignment) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(tensor.data) | limit;
  return bits & -bits;
}

// The library's C. It is not read unless there is something to add.
const Tensor& summand(const Gemm& op) { return op.addend ? op.addend : op.out; }

cudaDataType_t float_type(DType dtype) {
  if (dtype == DType::kFloat32) return CUDA_R_32F;
  return dtype == DType::kFloat16 ? CUDA_R_16F : CUDA_R_16BF;
}

// The libraries differ only in these functions and in `blas_version`. What depends on the card or
// on the library's release is in arch.json, and the caller has routed around it.
#ifdef HIPBLASLT_VERSION_MAJOR

bool has_device() {
  int devices = 0;
  return hipGetDeviceCount(&devices) == hipSuccess && devices > 0;
}

// hipblasLtCreate ends the process if it cannot allocate.
void before_making_a_handle(bool capturing) {
  if (!has_device()) throw Unsupported("there is no GPU");
  if (capturing) throw Unsupported("its first use cannot be in a graph capture");
}

// With no kernel files for the card, it returns one of several errors, depending on the release.
bool means_no_algorithm(cublasStatus_t status) { return status != CUBLAS_STATUS_SUCCESS; }

cudaDataType_t fp8_type(Fp8 format) {
  if (is_fnuz(format)) return is_e4m3(format) ? HIP_R_8F_E4M3_FNUZ : HIP_R_8F_E5M2_FNUZ;
  return is_e4m3(format) ? HIP_R_8F_E4M3 : HIP_R_8F_E5M2;
}

// The mode is a plain number, since the loaded library may know more of them than its headers did.
bool set_mx_mode([[maybe_unused]] cublasLtMatmulDesc_t matmul, [[maybe_unused]] int32_t mode) {
#if HIPBLASLT_VERSION_MAJOR >= 1  // ROCm 7
  const auto accepts = [&](cublasLtMatmulDescAttributes_t name) {
    return cublasLtMatmulDescSetAttribute(matmul, name, &mode, sizeof(mode)) ==
           CUBLAS_STATUS_SUCCESS;
  };
  return accepts(HIPBLASLT_MATMUL_DESC_A_SCALE_MODE) && accepts(HIPBLASLT_MATMUL_DESC_B_SCALE_MODE);
#else
  return false;
#endif
}

void set_vendor_options(cublasLtMatmulDesc_t matmul, const Gemm& op, int mx_mode, bool /*fast*/) {
  if (is_mx(op.a_scaling)) {
    if (!set_mx_mode(matmul, mx_mode)) throw Unsupported(join("it has no scale mode ", mx_mode));
  } else if (is_blocked(op.a_scaling)) {
    throw Unsupported("it has no kernels for 128-wide scale blocks");
  }
  if (op.bias) set<int32_t>(matmul, CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, float_type(op.bias.dtype));
}

// hipBLASLt has no preference for alignment or for the type of partial sums.
void set_vendor_preferences(cublasLtMatmulPreference_t, const Gemm&) {}

#else

void before_making_a_handle(bool /*capturing*/) {}

// The operands have been checked, so "invalid" means a combination that the library lacks.
bool means_no_algorithm(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE;
}

cudaDataType_t fp8_type(Fp8 format) {
  if (is_fnuz(format)) throw Unsupported("it has no FNUZ types");
  return is_e4m3(format) ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;
}

void set_vendor_options(cublasLtMatmulDesc_t matmul, const Gemm& op, int mx_mode, bool fast) {
  if (mx_mode) throw Unsupported("MX scales are not passed to it");
  if (op.bias && op.bias.dtype != op.dtype) throw Unsupported("the bias must have out's dtype");
  if (!is_scaled(op)) return;
  if (op.bias && op.dtype == DType::kFloat32) throw Unsupported("FP8 takes no float32 bias");
  if (!is_blocked(op.a_scaling)) return set<int8_t>(matmul, CUBLASLT_MATMUL_DESC_FAST_ACCUM, fast);
#if CUBLAS_VERSION >= 120900
  if (is_square(op.a_scaling) && is_square(op.b_scaling)) {
    throw Unsupported("only one operand can have 128 x 128 blocks");
  }
  const auto mode = [](Scaling scaling) {
    return is_square(scaling) ? CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F
                              : CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F;
  };
  set<int32_t>(matmul, CUBLASLT_MATMUL_DESC_A_SCALE_MODE, mode(op.b_scaling));
  set<int32_t>(matmul, CUBLASLT_MATMUL_DESC_B_SCALE_MODE, mode(op.a_scaling));
#else
  throw Unsupported("block scaling needs cuBLAS 12.9");
#endif
}

void set_vendor_preferences(cublasLtMatmulPreference_t wish, const Gemm& op) {
  set(wish, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(op.b));
  set(wish, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(op.a));
  set(wish, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(summand(op)));
  set(wish, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(op.out));
  if (op.dtype != DType::kFloat32) {  // the other schemes round partial sums to the output type
    set<uint32_t>(wish, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                  CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  }
}

#endif

// The part of the caller's buffer that is aligned as the library demands.
struct Workspace {
  void* data = nullptr;
  size_t bytes = 0;

  explicit Workspace(const Tensor& buffer) {
    if (!buffer) return;
    data = buffer.data, bytes = buffer.elements();
    if (!std::align(kFullAlignment, 1, data, bytes)) data = nullptr, bytes = 0;
  }
};

// One for each stream: hipBLASLt keeps flags in its handle, and two streams can deadlock on them.
// Handles are never destroyed: at exit the runtime may be gone already.
cublasLtHandle_t handle_of(const Queue& queue) {
  static std::mutex mutex;
  static std::map<int, std::map<void*, cublasLtHandle_t>> by_device;
  const std::lock_guard<std::mutex> lock(mutex);
  auto& handles = by_device[queue.device];
  if (const auto found = handles.find(queue.stream); found != handles.end()) return found->second;
  // Making one allocates, which a graph capture forbids.
  const bool capturing = is_capturing(queue);
  if (capturing && !handles.empty()) return handles.begin()->second;
  before_making_a_handle(capturing);
  cublasLtHandle_t handle;
  TE_CALL(cublasLtCreate, &handle);
  return handles[queue.stream] = handle;
}

// Declines what the library would reject only at launch, or not notice at all.
void require_support(const Gemm& op, int64_t k, const GemmChoice& choice) {
  if (k == 0 || std::max({op.m, op.n, k}) > std::numeric_limits<int32_t>::max()) {
    throw Unsupported("m, n and k must be from 1 to 2^31 - 1");
  }
  if (!is_scaled(op)) return;
  if (is_mx(op.a_scaling) && (!choice.mx_mode || k % kMxDepth)) {
    throw Unsupported("it wants MX scales in a layout of its own, and k a multiple of 128");
  }
  uint32_t least = std::min({alignment(op.a), alignment(op.b), alignment(op.out),
                             alignment(op.addend), alignment(op.bias)});
  if (is_blocked(op.a_scaling)) {
    least = std::min({least, alignment(op.a_scale_inv), alignment(op.b_scale_inv)});
  }
  if (least < kFp8Alignment || (op.m | op.n | k) % kFp8Alignment) {
    throw Unsupported("FP8 needs addresses and sizes that are multiples of 16");
  }
}

Owned<cublasLtMatrixLayout_t> make_layout(cudaDataType_t type, int64_t rows, int64_t columns) {
  cublasLtMatrixLayout_t layout;
  TE_CALL(cublasLtMatrixLayoutCreate, &layout, type, columns, rows, columns);
  return {layout, cublasLtMatrixLayoutDestroy};
}

Owned<cublasLtMatmulDesc_t> make_matmul(const Gemm& op, int mx_mode, bool fast) {
  const bool tf32 = fast && op.a.dtype == DType::kFloat32;
  cublasLtMatmulDesc_t matmul;
  TE_CALL(cublasLtMatmulDescCreate, &matmul,
          tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F);
  Owned<cublasLtMatmulDesc_t> owned(matmul, cublasLtMatmulDescDestroy);
  set<int32_t>(matmul, CUBLASLT_MATMUL_DESC_TRANSA, op.b_transposed ? CUBLAS_OP_N : CUBLAS_OP_T);
  set<int32_t>(matmul, CUBLASLT_MATMUL_DESC_TRANSB, op.a_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (op.bias) set<uint32_t>(matmul, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
  set_vendor_options(matmul, op, mx_mode, fast);
  return owned;
}

Owned<cublasLtMatmulPreference_t> make_preferences(const Gemm& op) {
  cublasLtMatmulPreference_t wish;
  TE_CALL(cublasLtMatmulPreferenceCreate, &wish);
  Owned<cublasLtMatmulPreference_t> owned(wish, cublasLtMatmulPreferenceDestroy);
  set<uint64_t>(wish, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, Workspace(op.workspace).bytes);
  set_vendor_preferences(wish, op);
  return owned;
}

// The descriptors and the algorithm for all ops with one key.
class Plan {
 public:
  Plan(const Gemm& op, const GemmChoice& choice, cublasLtHandle_t handle)
      : a_(make_layout(input_type(op, op.a_format), op.a_rows, op.a_columns)),
        b_(make_layout(input_type(op, op.b_format), op.b_rows, op.b_columns)),
        out_(make_layout(float_type(op.dtype), op.m, op.n)),
        matmul_(nullptr, cublasLtMatmulDescDestroy) {
    // `fast` is a permission, and not every card has kernels that use it.
    found_ = search(op, choice, handle, op.fast) || (op.fast && search(op, choice, handle, false));
  }

  bool found() const { return found_; }

  void run(const Gemm& op, const Queue& queue) {
    const float alpha = 1, beta = op.accumulate || op.addend;
    const Workspace workspace(op.workspace);
    const std::lock_guard<std::mutex> lock(mutex_);  // the descriptor holds this call's pointers
    set_pointers(op);
    TE_CALL(cublasLtMatmul, handle_of(queue), matmul_.get(), &alpha, op.b.data, b_.get(), op.a.data,
            a_.get(), &beta, summand(op).data, out_.get(), op.out.data, out_.get(), &algorithm_,
            workspace.data, workspace.bytes, static_cast<cudaStream_t>(queue.stream));
  }

 private:
  static cudaDataType_t input_type(const Gemm& op, Fp8 format) {
    return is_scaled(op) ? fp8_type(format) : float_type(op.a.dtype);
  }

  void set_pointers(const Gemm& op) {
    if (op.bias) set(matmul_.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER, op.bias.data);
    if (!is_scaled(op)) return;
    set(matmul_.get(), CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, op.b_scale_inv.data);
    set(matmul_.get(), CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, op.a_scale_inv.data);
  }

  bool search(const Gemm& op, const GemmChoice& choice, cublasLtHandle_t handle, bool fast) {
    matmul_ = make_matmul(op, choice.mx_mode, fast);
    set_pointers(op);  // the heuristic looks at their alignment
    cublasLtMatmulHeuristicResult_t results[kGemmAlgorithms] = {};
    int count = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        handle, matmul_.get(), b_.get(), a_.get(), out_.get(), out_.get(),
        make_preferences(op).get(), choice.algorithm ? kGemmAlgorithms : 1, results, &count);
    if (means_no_algorithm(status)) return false;
    check(status, "the BLASLt heuristic");
    const auto& result = results[choice.algorithm];
    algorithm_ = result.algo;
    // hipBLASLt's heuristic for MX has listed algorithms that need more workspace than it was told.
    return choice.algorithm < count && result.state == CUBLAS_STATUS_SUCCESS &&
           result.workspaceSize <= Workspace(op.workspace).bytes;
  }

  Owned<cublasLtMatrixLayout_t> a_, b_, out_;
  Owned<cublasLtMatmulDesc_t> matmul_;
  cublasLtMatmulAlgo_t algorithm_{};
  bool found_;  // a failed search is cached too
  std::mutex mutex_;
};

// Everything that a plan depends on.
auto key_of(const Gemm& op, int64_t k, const GemmChoice& choice, int device) {
  const auto pack = [](auto... parts) { return std::array{int64_t(parts)...}; };
  return pack(op.m, op.n, k, device, op.a.dtype, op.dtype, op.a_transposed, op.b_transposed,
              op.a_scaling, op.b_scaling, op.a_format, op.b_format, op.fast, op.bias.dtype,
              choice.algorithm, choice.mx_mode, Workspace(op.workspace).bytes, alignment(op.a),
              alignment(op.b), alignment(op.out), alignment(summand(op)), alignment(op.bias),
              alignment(op.a_scale_inv, kFp8Alignment), alignment(op.b_scale_inv, kFp8Alignment));
}

}  // namespace

#ifdef HIPBLASLT_VERSION_MAJOR

const char* const kBlasName = "hipBLASLt";

std::array<int, 3> blas_version(const Queue& queue) {
  if (!has_device()) {
    return {HIPBLASLT_VERSION_MAJOR, HIPBLASLT_VERSION_MINOR, HIPBLASLT_VERSION_PATCH};
  }
  const DeviceGuard guard(queue.device);
  int version = 0;
  TE_CALL(hipblasLtGetVersion, handle_of(queue), &version);
  return {version / 100000, version / 100 % 1000, version % 100};
}

#else

const char* const kBlasName = "cuBLASLt";

std::array<int, 3> blas_version(const Queue&) {
  const int version = cublasLtGetVersion();
  return {version / 10000, version / 100 % 100, version % 100};
}

#endif

bool is_capturing(const Queue& queue) {
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  (void)cudaStreamIsCapturing(static_cast<cudaStream_t>(queue.stream), &capture);
  return capture != cudaStreamCaptureStatusNone;
}

void prepare_blas(const Queue& queue) { handle_of(queue); }

void read_back(void* destination, const Tensor& tensor, const Queue& queue) {
  const auto stream = static_cast<cudaStream_t>(queue.stream);
  const size_t bytes = tensor.elements() * size_of(tensor.dtype);
  auto status = cudaMemcpyAsync(destination, tensor.data, bytes, cudaMemcpyDeviceToHost, stream);
  if (status == cudaSuccess) status = cudaStreamSynchronize(stream);
  if (status != cudaSuccess) throw std::runtime_error(join("a copy failed with error ", status));
}

void multiply(const Gemm& op, int64_t k, const GemmChoice& choice, const Queue& queue) {
  require_support(op, k, choice);
  auto key = key_of(op, k, choice, queue.device);
  static auto& plans = *new PlanCache<decltype(key), Plan>(kCachedPlans);  // outlives the library
  const auto plan =
      plans.find_or_make(key, [&] { return std::make_shared<Plan>(op, choice, handle_of(queue)); });
  if (!plan->found()) throw Unsupported("its heuristic has no algorithm for this problem");
  if (!choice.only_plan) plan->run(op, queue);
}

}  // namespace te
