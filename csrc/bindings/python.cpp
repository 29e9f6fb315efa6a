// The Python binding: one function for each row of the op table, and those of gemm.h and upload.h.
//
// Tensors arrive through DLPack, so the core needs no framework's headers. The ops skip pybind11's
// overload dispatch, which would cost more than all the rest of a call.

#include <pybind11/pybind11.h>

#include <optional>

#include "bindings/dlpack.h"
#include "bindings/xla.h"
#include "gemm/gemm.h"
#include "kernels/upload.h"
#include "ops.h"
#include "platform/runtime.h"

namespace py = pybind11;

namespace te {
namespace {

// How the framework's tensors are read. Set once, by `connect`; the objects are never freed.
struct Framework {
  PyTypeObject* tensor_type = nullptr;
  const dlpack::ExchangeApi* api = nullptr;
  py::handle to_capsule, current_stream;  // for a framework without the exchange API
} framework;

py::handle unsupported_error;

void connect(py::type tensor_type, py::function to_capsule, py::function current_stream,
             bool use_exchange_api) {
  constexpr const char* kCapsuleName = "dlpack_exchange_api";
  const py::object capsule = py::getattr(tensor_type, "__dlpack_c_exchange_api__", py::none());
  const dlpack::ExchangeApi* api = nullptr;
  if (use_exchange_api && PyCapsule_IsValid(capsule.ptr(), kCapsuleName)) {
    api = static_cast<dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kCapsuleName));
    if (api->major_version != 1 || !api->borrow) api = nullptr;
  }
  framework = {reinterpret_cast<PyTypeObject*>(tensor_type.release().ptr()), api,
               to_capsule.release(), current_stream.release()};
}

[[noreturn]] void wrong_type(const char* name, PyObject* value, const char* expected) {
  throw py::type_error(join(name, " is a ", Py_TYPE(value)->tp_name, ", expected ", expected));
}

// Fills an op's fields from Python arguments, and finds the device that they are on.
class Reader {
 public:
  explicit Reader(PyObject* const* arguments) : arguments_(arguments) {}

  template <class Op>
  Op read() {
    Op op;
    next_ = arguments_;
    op.visit([&](const char* name, auto& field) { convert(name, *next_++, field); });
    op.check();
    return op;
  }

  // Each tensor operand is None, a list or a stack, and all are as long as the first, a list.
  template <class Op>
  std::vector<Op> read_batch() {
    if (!PyList_Check(arguments_[0])) wrong_type("the first operand", arguments_[0], "a list");
    count_ = PyList_GET_SIZE(arguments_[0]);
    stacks_.resize(Op::kOperands);
    std::vector<Op> ops;
    ops.reserve(count_);
    for (item_ = 0; item_ < count_; ++item_) ops.push_back(read<Op>());
    return ops;
  }

  Queue queue() const {
    Queue queue{device_.value_or(current_device())};
    if (!framework.api) {
      queue.stream = reinterpret_cast<void*>(framework.current_stream(queue.device).cast<size_t>());
    } else if (kDlpackDeviceType != kCpu &&
               framework.api->current_stream(kDlpackDeviceType, queue.device, &queue.stream)) {
      throw py::error_already_set();
    }
    return queue;
  }

 private:
  static constexpr int kCpu = 1;

  void convert(const char* name, PyObject* value, Tensor& tensor) {
    const bool listed = item_ >= 0 && PyList_Check(value);
    if (listed) {
      TE_REQUIRE(PyList_GET_SIZE(value) == count_, name, " has ", PyList_GET_SIZE(value),
                 " tensors, expected ", count_);
      value = PyList_GET_ITEM(value, item_);
    }
    if (value == Py_None) return;
    const size_t operand = next_ - arguments_ - 1;
    if (item_ > 0 && !listed) return take_item(name, tensor = stacks_[operand]);
    if (!framework.tensor_type || !PyObject_TypeCheck(value, framework.tensor_type)) {
      wrong_type(name, value, "a tensor");
    }
    const dlpack::TensorView view = borrow(value);
    TE_REQUIRE(view.device_type == kDlpackDeviceType, name, " is not on a device of the ",
               kPlatformName, " platform, which this core was built for");
    TE_REQUIRE(view.device_id == device_.value_or(view.device_id), name, " is on device ",
               view.device_id, ", but earlier operands are on device ", *device_);
    device_ = view.device_id;
    tensor = {static_cast<char*>(view.data) + view.byte_offset, view.shape, view.strides, view.rank,
              view.dtype()};
    TE_REQUIRE(view.strides || view.rank == 0, name, " has no strides");
    TE_REQUIRE(view.data || tensor.elements() == 0, name, " has no memory");
    if (item_ < 0 || listed) return;
    stacks_[operand] = tensor;
    take_item(name, tensor);
  }

  void take_item(const char* name, Tensor& stack) const {
    TE_REQUIRE(stack.rank > 0 && stack.shape[0] == count_, name, " has shape ", stack.shape_text(),
               ", expected a list or a stack of ", count_, " tensors");
    if (stack.data) stack.data = stack.as<char>() + item_ * stack.strides[0] * size_of(stack.dtype);
    ++stack.shape, ++stack.strides, --stack.rank;
  }

  void convert(const char* name, PyObject* value, bool& flag) {
    if (!PyBool_Check(value)) wrong_type(name, value, "a bool");
    flag = value == Py_True;
  }

  void convert(const char* name, PyObject* value, float& number) {
    if (!PyFloat_Check(value) && !PyLong_Check(value)) wrong_type(name, value, "a number");
    number = PyFloat_AsDouble(value);
    if (PyErr_Occurred()) throw py::error_already_set();
  }

  void convert(const char* name, PyObject* value, int64_t& number) {
    if (!PyLong_Check(value)) wrong_type(name, value, "an int");
    number = PyLong_AsLongLong(value);
    if (PyErr_Occurred()) throw py::error_already_set();
  }

  void convert(const char* name, PyObject* value, std::vector<int64_t>& numbers) {
    if (!PyList_Check(value)) wrong_type(name, value, "a list");
    numbers.resize(PyList_GET_SIZE(value));
    for (size_t i = 0; i < numbers.size(); ++i)
      convert(name, PyList_GET_ITEM(value, i), numbers[i]);
  }

  template <class Enum>
  void convert(const char* name, PyObject* value, Enum& choice) {
    if (!PyLong_Check(value)) wrong_type(name, value, "an int");
    int overflow;
    const long number = PyLong_AsLongAndOverflow(value, &overflow);
    TE_REQUIRE(number >= 0 && number < long(Enum::kCount), name, " is ", number, ", expected 0 to ",
               long(Enum::kCount) - 1);
    choice = Enum(number);
  }

  dlpack::TensorView borrow(PyObject* tensor) {
    if (framework.api) {
      dlpack::TensorView view;
      if (framework.api->borrow(tensor, &view)) throw py::error_already_set();
      return view;
    }
    const py::object& capsule = capsules_.emplace_back(framework.to_capsule(py::handle(tensor)));
    const void* view = PyCapsule_GetPointer(capsule.ptr(), "dltensor");
    if (!view) throw py::error_already_set();
    return *static_cast<const dlpack::TensorView*>(view);
  }

  PyObject* const* arguments_;
  PyObject* const* next_ = nullptr;
  Py_ssize_t item_ = -1, count_ = 0;
  std::optional<int> device_;
  std::vector<Tensor> stacks_;  // by operand, as the first item read them
  std::vector<py::object> capsules_;
};

template <class Op>
void invoke(PyObject* const* arguments, Py_ssize_t count) {
  if (count != Op::kOperands) {
    throw py::type_error(join("got ", count, " operands, expected ", Op::kOperands));
  }
  Reader reader(arguments);
  const auto op = [&] {
    if constexpr (Op::kBatched) {
      return reader.read_batch<Op>();
    } else {
      return reader.read<Op>();
    }
  }();
  const Queue queue = reader.queue();
  const DeviceGuard guard(queue.device);
  launch(op, queue);
}

template <class Op>
PyObject* call(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  const auto fail = [](PyObject* type, const std::exception& error) {
    return PyErr_Format(type, "%s: %s", Op::kName, error.what());
  };
  try {
    invoke<Op>(arguments, count);
    Py_RETURN_NONE;
  } catch (py::error_already_set& error) {
    error.restore();
    return nullptr;
  } catch (const py::type_error& error) {
    return fail(PyExc_TypeError, error);
  } catch (const std::invalid_argument& error) {
    return fail(PyExc_ValueError, error);
  } catch (const Unsupported& error) {
    return fail(unsupported_error.ptr(), error);
  } catch (const std::exception& error) {
    return fail(PyExc_RuntimeError, error);
  }
}

py::tuple version_of_blas(int device, uintptr_t stream) try {
  const auto [major, minor, patch] = blas_version({device, reinterpret_cast<void*>(stream)});
  return py::make_tuple(major, minor, patch);
} catch (const Unsupported& error) {
  PyErr_SetString(unsupported_error.ptr(), error.what());
  throw py::error_already_set();
}

bool stream_is_capturing(int device, uintptr_t stream) {
  const DeviceGuard guard(device);
  return is_capturing({device, reinterpret_cast<void*>(stream)});
}

#define TE_METHOD(Op)                                                                          \
  {Op::kName, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call<Op>)), METH_FASTCALL, \
   nullptr},
PyMethodDef methods[] = {TE_FOR_EACH_OP(TE_METHOD) TE_METHOD(GemmWith) TE_METHOD(CheckGemm)
                             TE_METHOD(Upload){}};

}  // namespace
}  // namespace te

PYBIND11_MODULE(_native, module) {
  module.doc() = "The native ops. Their operands are in transformer_engine/common/_op_table.py.";
  if (PyModule_AddFunctions(module.ptr(), te::methods)) throw py::error_already_set();
  te::unsupported_error =
      py::exception<te::Unsupported>(module, "Unsupported", PyExc_RuntimeError).release();
  module.attr("platform") = te::kPlatformName;
  module.attr("runtime_major") = te::kRuntimeMajor;
  module.attr("targets") = TE_TARGETS;
  module.attr("blas_name") = te::kBlasName;
  module.def("blas_version", te::version_of_blas, py::arg("device") = 0, py::arg("stream") = 0);
  module.attr("gemm_algorithms") = te::kGemmAlgorithms;
  module.def("is_capturing", te::stream_is_capturing);
  module.def("connect", te::connect);
  te::add_xla_functions(module);
#ifdef TE_PLATFORM_HOST
  module.def("set_wave_size", te::set_wave_size);
#endif
}
