// The parts of the DLPack 1.x binary interface that the Python binding reads.
#pragma once

#include <cstdint>

#include "operands.h"

namespace te::dlpack {

constexpr int kCpu = 1;  // a device type

struct TensorView {
  void* data;
  int32_t device_type, device_id;
  int32_t rank;
  uint8_t type_code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;

  char* address() const { return static_cast<char*>(data) + byte_offset; }

  DType dtype() const {
    enum { kInt = 0, kUint = 1, kFloat = 2, kBfloat = 4 };
    if (lanes != 1) return DType::kOther;
    if (type_code == kFloat && bits == 32) return DType::kFloat32;
    if (type_code == kFloat && bits == 16) return DType::kFloat16;
    if (type_code == kBfloat && bits == 16) return DType::kBfloat16;
    if (type_code == kUint && bits == 8) return DType::kUint8;
    if (type_code == kInt && bits == 32) return DType::kInt32;
    return type_code == kInt && bits == 64 ? DType::kInt64 : DType::kOther;
  }
};

// What a tensor type's `__dlpack_c_exchange_api__` points to. Functions return 0, or set a Python
// exception.
struct ExchangeApi {
  uint32_t major_version, minor_version;
  const void* older_api;
  const void* owning_conversions[3];
  int (*borrow)(void* python_tensor, TensorView* view);
  int (*current_stream)(int32_t device_type, int32_t device_id, void** stream);
};

}  // namespace te::dlpack
