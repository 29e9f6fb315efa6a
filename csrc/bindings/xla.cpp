// An XLA FFI handler for each row of the op table, and for the ops of gemm.h.
//
// Every operand is an attribute of the call. That of a tensor lists the number of its buffer, and
// may go on to describe a view of it. The other end is transformer_engine/jax/_backend/ffi.py.

#include "bindings/xla.h"

#include <cfenv>
#include <list>
#include <string_view>

#include "bindings/xla_abi.h"
#include "gemm/gemm.h"
#include "ops.h"
#include "platform/runtime.h"

namespace py = pybind11;

namespace te {
namespace {

using Sizes = std::vector<int64_t>;

// Keeps the shapes and strides of tensors that come without them.
class Shapes {
 public:
  Tensor dense(void* data, Sizes shape, DType dtype) {
    const int rank = shape.size();
    Sizes& sizes = kept_.emplace_back(std::move(shape));
    sizes.resize(2 * rank, 1);
    for (int i = rank - 1; i > 0; --i) sizes[rank + i - 1] = sizes[rank + i] * sizes[i];
    return {data, sizes.data(), sizes.data() + rank, rank, dtype};
  }

 private:
  std::list<Sizes> kept_;
};

// `numbers` are an offset, a shape and its strides.
Tensor view_of(const char* name, const Tensor& whole, const int64_t* numbers, int rank) {
  Tensor view{whole.data, numbers + 1, numbers + 1 + rank, rank, whole.dtype};
  int64_t last = numbers[0];
  for (int i = 0; i <= 2 * rank; ++i) TE_REQUIRE(numbers[i] >= 0, name, " has a negative size");
  if (view.elements() == 0) return view;
  for (int i = 0; i < rank; ++i) last += (view.shape[i] - 1) * view.strides[i];
  TE_REQUIRE(last < whole.elements(), name, " reaches element ", last, " of ", whole.elements());
  view.data = whole.as<char>() + numbers[0] * size_of(whole.dtype);
  return view;
}

// Fills an op's fields from a call frame.
class Reader {
 public:
  explicit Reader(const xla::CallFrame& frame) : frame_(frame) {}

  void operator()(const char* name, Tensor& tensor) {
    const auto* place = find<xla::Array>(name, xla::kArrayAttribute, xla::kS64);
    if (!place) return;
    TE_REQUIRE(place->count > 0, name, " names no buffer");
    const auto* numbers = static_cast<const int64_t*>(place->data);
    const xla::Buffer& buffer = buffer_at(name, numbers[0]);
    Sizes shape(buffer.shape, buffer.shape + buffer.rank);
    if (place->count == 2 && numbers[1] == kPairsOfWords) {
      const bool words = buffer.type == xla::kU32 || buffer.type == xla::kS32;
      TE_REQUIRE(words && !shape.empty() && shape.back() == 2, name, " is not in pairs of words");
      shape.pop_back();
      tensor = shapes_.dense(buffer.data, shape, DType::kInt64);
      return;
    }
    tensor = shapes_.dense(buffer.data, shape, buffer.dtype());
    if (place->count > 1) tensor = view_of(name, tensor, numbers + 1, place->count / 2 - 1);
  }

  void operator()(const char* name, float& number) { number = scalar<float>(name, xla::kF32); }

  template <class Whole>
  void operator()(const char* name, Whole& field) {
    const int64_t number = scalar<int64_t>(name, xla::kS64);
    if constexpr (std::is_enum_v<Whole>) {
      TE_REQUIRE(number >= 0 && number < int64_t(Whole::kCount), name, " is ", number,
                 ", expected 0 to ", int64_t(Whole::kCount) - 1);
    }
    field = Whole(number);
  }

 private:
  static constexpr int64_t kPairsOfWords = -1;

  template <class Attribute>
  const Attribute* find(std::string_view name, int kind, xla::Type type) const {
    const xla::Attributes& all = frame_.attributes;
    for (int64_t i = 0; i < all.count; ++i) {
      if (name != std::string_view(all.names[i]->text, all.names[i]->length)) continue;
      const auto* found = static_cast<const Attribute*>(all.items[i]);
      TE_REQUIRE(all.kinds[i] == kind && found->type == type, name, " has the wrong type");
      return found;
    }
    return nullptr;
  }

  template <class Number>
  Number scalar(const char* name, xla::Type type) const {
    const auto* found = find<xla::Scalar>(name, xla::kScalarAttribute, type);
    TE_REQUIRE(found, name, " is required");
    return *static_cast<const Number*>(found->data);
  }

  const xla::Buffer& buffer_at(const char* name, int64_t number) const {
    const xla::Buffers& buffers = number < 0 ? frame_.results : frame_.arguments;
    const int64_t index = number < 0 ? ~number : number;
    TE_REQUIRE(index < buffers.count, name, " names buffer ", number, ", which the call lacks");
    return *buffers.items[index];
  }

  const xla::CallFrame& frame_;
  Shapes shapes_;
};

#ifdef TE_PLATFORM_HOST

// XLA's threads flush subnormal numbers to zero, which the kernels on a card do not.
class Surroundings {
 public:
  Surroundings() { std::fegetenv(&outer_), std::fesetenv(FE_DFL_ENV); }
  ~Surroundings() { std::fesetenv(&outer_); }
  xla::Error* find_queue(const xla::CallFrame&, Queue&) const { return nullptr; }

 private:
  std::fenv_t outer_;
};

#else

struct Surroundings {
  // XLA has made the stream's device current.
  xla::Error* find_queue(const xla::CallFrame& frame, Queue& queue) const {
    xla::StreamQuery query{{sizeof(query)}, frame.context, nullptr};
    xla::Error* error = frame.api->find_stream(&query);
    queue = {current_device(), query.stream};
    return error;
  }
};

#endif

// XLA's capture of hipBLASLt hangs, a grouped GEMM waits for its stream, and attention libraries
// load their kernels on first use.
template <class Op>
bool is_capturable() {
  if (std::is_same_v<Op, AttentionForward> || std::is_same_v<Op, AttentionBackward>) return false;
  if (!std::is_base_of_v<Gemm, Op>) return true;
  return !std::is_same_v<Op, GroupedGemm> && kPlatformName == std::string_view("cuda");
}

// XLA calls a handler once with an extension, to ask what it is.
bool describes_itself(const xla::CallFrame& frame, bool capturable) {
  const xla::Extension* extension = frame.header.extensions;
  if (!extension || extension->type != xla::kMetadataExtension) return false;
  xla::Metadata& metadata = *reinterpret_cast<const xla::MetadataExtension*>(extension)->metadata;
  metadata.version = {{sizeof(xla::Version)}, xla::kMajorVersion, xla::kMinorVersion};
  metadata.traits = capturable ? xla::kCommandBufferCompatible : 0;
  return true;
}

template <class Op>
xla::Error* execute(const xla::CallFrame& frame) {
  Queue queue;
  const Surroundings surroundings;
  if (xla::Error* error = surroundings.find_queue(frame, queue)) return error;
  if (frame.stage == xla::kInitializeStage) {
    prepare_blas(queue);
    return nullptr;
  }
  Reader reader(frame);
  Op op;
  op.visit(reader);
  op.check();
  if constexpr (Op::kBatched) {
    launch(std::vector{op}, queue);
  } else {
    launch(op, queue);
  }
  return nullptr;
}

template <class Op>
xla::Error* handle(const xla::CallFrame* frame) {
  const auto fail = [&](xla::Code code, const std::exception& error) {
    const std::string message = join(Op::kName, ": ", error.what());
    xla::NewError details{{offsetof(xla::NewError, code) + sizeof(code)}, message.c_str(), code};
    return frame->api->make_error(&details);
  };
  try {
    return describes_itself(*frame, is_capturable<Op>()) ? nullptr : execute<Op>(*frame);
  } catch (const std::invalid_argument& error) {
    return fail(xla::kInvalidArgument, error);
  } catch (const Unsupported& error) {
    return fail(xla::kUnimplemented, error);
  } catch (const std::exception& error) {
    return fail(xla::kInternal, error);
  }
}

// By stage. XLA initializes a call on each device before it captures it.
template <class Op>
py::dict stages_of() {
  py::dict stages;
  stages["execute"] = py::capsule(reinterpret_cast<void*>(handle<Op>));
  if (std::is_base_of_v<Gemm, Op> && is_capturable<Op>()) stages["initialize"] = stages["execute"];
  return stages;
}

py::dict handlers() {
  py::dict all;
#define TE_HANDLER(Op) all[Op::kName] = stages_of<Op>();
  TE_FOR_EACH_OP(TE_HANDLER) TE_HANDLER(GemmWith) TE_HANDLER(GroupedGemm) return all;
}

DType dtype_named(const std::string& name) {
  for (int i = 0; i <= int(DType::kBfloat16); ++i) {
    if (name == name_of(DType(i))) return DType(i);
  }
  return DType::kOther;
}

// A compiled program cannot fall back, so the library is asked beforehand. `operands` are those of
// `gemm_with` by name, with anything that has a shape and a dtype for a tensor.
std::string why_no_gemm(int device, const py::dict& operands) try {
  void* const aligned = reinterpret_cast<void*>(uintptr_t{1} << 20);  // never read
  Shapes shapes;
  GemmWith op;
  op.visit([&](const char* name, auto& field) {
    using Field = std::decay_t<decltype(field)>;
    if (!operands.contains(name) || operands[name].is_none()) return;
    const py::object value = operands[name];
    if constexpr (std::is_same_v<Field, Tensor>) {
      Sizes shape;
      for (const py::handle size : value.attr("shape")) shape.push_back(size.cast<int64_t>());
      field = shapes.dense(aligned, shape, dtype_named(py::str(value.attr("dtype"))));
    } else {
      field = Field(value.cast<int64_t>());
    }
  });
  op.check();
  op.only_plan = true;
  const DeviceGuard guard(device);
  launch(op, {device});
  return "";
} catch (const Unsupported& error) {
  return error.what();
}

}  // namespace

void add_xla_functions(py::module_& module) {
  module.def("xla_handlers", handlers);
  module.def("why_no_gemm", why_no_gemm);
}

}  // namespace te
