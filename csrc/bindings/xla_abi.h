// The parts of the binary interface of XLA's FFI, version 0.1, that the handlers use.
//
// XLA accepts a handler of any version from 0.1 up to its own, but not a later one. So the headers
// of one jaxlib would shut out the older ones, while this serves JAX 0.8 to 0.11 and builds without
// JAX. tests/xla_abi_check.cpp holds it to the installed jaxlib's header.
#pragma once

#include <cstddef>
#include <cstdint>

#include "operands.h"

namespace te::xla {

constexpr int kMajorVersion = 0, kMinorVersion = 1;
constexpr int kMetadataExtension = 1, kArrayAttribute = 1, kScalarAttribute = 3,
              kInitializeStage = 2;
constexpr uint32_t kCommandBufferCompatible = 1;

enum Type : int { kS32 = 4, kS64 = 5, kU8 = 6, kU32 = 8, kF16 = 10, kF32 = 11, kBf16 = 16 };
enum Code : int { kInvalidArgument = 3, kUnimplemented = 12, kInternal = 13 };

struct Extension {
  size_t size;
  int type;
  Extension* next;
};

// How nearly every struct starts.
struct Header {
  size_t size;
  Extension* extensions = nullptr;
};

struct Version {
  Header header;
  int major, minor;
};

struct Metadata {
  size_t size;
  Version version;
  uint32_t traits;
};

struct MetadataExtension {
  Extension extension;
  Metadata* metadata;
};

struct Buffer {
  Header header;
  Type type;
  void* data;
  int64_t rank;
  const int64_t* shape;

  DType dtype() const {
    if (type == kF32) return DType::kFloat32;
    if (type == kF16) return DType::kFloat16;
    if (type == kBf16) return DType::kBfloat16;
    if (type == kU8) return DType::kUint8;
    if (type == kS32) return DType::kInt32;
    return type == kS64 ? DType::kInt64 : DType::kOther;
  }
};

struct Buffers {
  Header header;
  int64_t count;
  const int* kinds;
  const Buffer* const* items;
};

struct Name {
  const char* text;
  size_t length;
};

struct Scalar {
  Type type;
  const void* data;
};

struct Array {
  Type type;
  size_t count;
  const void* data;
};

struct Attributes {
  Header header;
  int64_t count;
  const int* kinds;
  const Name* const* names;
  const void* const* items;
};

struct Error;

struct NewError {
  Header header;
  const char* message;
  Code code;
};

struct StreamQuery {
  Header header;
  void* context;
  void* stream;
};

struct Api {
  Header header;
  Version version;
  const void* internal;
  Error* (*make_error)(NewError*);
  const void* unused[3];
  Error* (*find_stream)(StreamQuery*);
};

struct CallFrame {
  Header header;
  const Api* api;
  void* context;
  int stage;
  Buffers arguments, results;
  Attributes attributes;
};

}  // namespace te::xla
