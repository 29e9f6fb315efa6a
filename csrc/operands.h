// Framework-free views of an op's operands, and the checks that the op table asks for.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace te {

enum class DType : int { kOther, kUint8, kInt32, kInt64, kFloat32, kFloat16, kBfloat16 };

inline const char* name_of(DType dtype) {
  constexpr const char* kNames[] = {
      "of an unsupported dtype", "uint8", "int32", "int64", "float32", "float16", "bfloat16"};
  return kNames[static_cast<int>(dtype)];
}

inline int size_of(DType dtype) {
  constexpr int kBytes[] = {0, 1, 4, 8, 4, 2, 2};
  return kBytes[static_cast<int>(dtype)];
}

inline bool is_float(DType dtype) { return dtype >= DType::kFloat32; }

// Borrowed memory. `shape` and `strides` count elements and belong to the framework.
struct Tensor {
  void* data = nullptr;
  const int64_t* shape = nullptr;
  const int64_t* strides = nullptr;
  int rank = -1;  // negative for an absent operand
  DType dtype = DType::kOther;

  explicit operator bool() const { return rank >= 0; }

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }

  // The product of the first `count` sizes.
  int64_t elements(int count) const {
    int64_t product = 1;
    for (int i = 0; i < count; ++i) product *= shape[i];
    return product;
  }
  int64_t elements() const { return elements(rank); }

  std::string shape_text() const {
    std::string text = "[";
    for (int i = 0; i < rank; ++i) text += (i ? ", " : "") + std::to_string(shape[i]);
    return text + "]";
  }
};

// Where an op runs. The binding has made `device` current.
struct Queue {
  int device = 0;
  void* stream = nullptr;
};

// The base of every op's arguments.
struct Arguments {
  DType dtype = DType::kOther;  // the table's T
};

constexpr int64_t kUnknownSize = -1;

// The arguments are right, but this back end has no kernel for them. Nothing was launched.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

#define TE_REQUIRE(condition, ...)                                          \
  do {                                                                      \
    if (!(condition)) throw std::invalid_argument(::te::join(__VA_ARGS__)); \
  } while (0)

// Checks one tensor. An absent optional tensor passes every check.
class Expect {
 public:
  Expect(const char* name, const Tensor& tensor, bool optional) : name_(name), t_(tensor) {
    TE_REQUIRE(t_ || optional, name_, " is required");
  }

  Expect& dtype(DType wanted) {
    TE_REQUIRE(!t_ || t_.dtype == wanted, name_, " is ", name_of(t_.dtype), ", expected ",
               name_of(wanted));
    return *this;
  }

  Expect& any_float() {
    TE_REQUIRE(!t_ || is_float(t_.dtype), name_, " is ", name_of(t_.dtype),
               ", expected float32, float16 or bfloat16");
    return *this;
  }

  Expect& shared_float(DType& shared) {
    if (t_ && shared == DType::kOther) shared = t_.dtype;
    return any_float().dtype(shared);
  }

  Expect& dense_rows() { return dense_from(t_.rank - 1); }
  Expect& dense() { return dense_from(0); }

  // A size that is still kUnknownSize takes the tensor's. If `pattern` starts with a star, the
  // first size is the product of the leading dimensions.
  template <class... Sizes>
  Expect& shape(const char* pattern, Sizes&&... sizes) {
    if (!t_) return *this;
    const int named = sizeof...(sizes), leading = t_.rank - named + 1;
    bool fits = pattern[0] == '*' ? leading >= 0 : leading == 1;
    int i = 0;
    const auto next = [&] { return i++ ? t_.shape[leading + i - 2] : t_.elements(leading); };
    fits = fits && (agrees(sizes, next()) && ...);
    TE_REQUIRE(fits, name_, " has shape ", t_.shape_text(), ", expected (", pattern,
               ") =", (size_text(sizes) + ...));
    return *this;
  }

 private:
  static bool agrees(const int64_t& size, int64_t actual) { return size == actual; }
  static bool agrees(int64_t& size, int64_t actual) {
    if (size == kUnknownSize) size = actual;
    return size == actual;
  }
  static std::string size_text(int64_t size) {
    return size == kUnknownSize ? " any" : " " + std::to_string(size);
  }

  Expect& dense_from(int first) {
    if (t_.rank <= 0 || t_.elements() == 0) return *this;
    int64_t step = 1;
    for (int i = t_.rank - 1; i >= first; step *= t_.shape[i--]) {
      TE_REQUIRE(t_.shape[i] == 1 || t_.strides[i] == step, name_,
                 " is not contiguous in dimension ", i);
    }
    return *this;
  }

  const char* name_;
  const Tensor& t_;
};

}  // namespace te
