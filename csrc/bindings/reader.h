// Reads an op's operands from Python.
//
// Tensors arrive through DLPack, so the core needs no framework's headers.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>
#include <vector>

#include "bindings/dlpack.h"
#include "platform/runtime.h"

namespace te {

namespace py = pybind11;

// How the framework's tensors are read. Set once, by `connect`; the objects are never freed.
inline struct Framework {
  PyTypeObject* tensor_type = nullptr;
  const dlpack::ExchangeApi* api = nullptr;
  py::handle to_capsule, current_stream;  // for a framework without the exchange API
} framework;

inline Queue current_queue(int device) {
  Queue queue{device};
  if (!framework.api) {
    queue.stream = reinterpret_cast<void*>(framework.current_stream(device).cast<size_t>());
  } else if (kDlpackDeviceType != dlpack::kCpu &&
             framework.api->current_stream(kDlpackDeviceType, device, &queue.stream)) {
    throw py::error_already_set();
  }
  return queue;
}

inline bool is_tensor(PyObject* value) {
  return framework.tensor_type && PyObject_TypeCheck(value, framework.tensor_type);
}

[[noreturn]] inline void wrong_type(const char* name, PyObject* value, const char* expected) {
  throw py::type_error(join(name, " is a ", Py_TYPE(value)->tp_name, ", expected ", expected));
}

// Fills an op's fields from Python arguments, and finds the device that they are on.
class Reader {
 public:
  // `sources` gets the object that each present tensor was read from, in the order of `visit`.
  explicit Reader(PyObject* const* arguments = nullptr, std::vector<PyObject*>* sources = nullptr)
      : arguments_(arguments), sources_(sources) {}

  // The op, or a vector of them if it is batched.
  template <class Op>
  auto read_all(Py_ssize_t count) {
    if (count != Op::kOperands) {
      throw py::type_error(join("got ", count, " operands, expected ", Op::kOperands));
    }
    if constexpr (Op::kBatched) {
      return read_batch<Op>();
    } else {
      return read<Op>();
    }
  }

  // Valid while the tensor and this reader live.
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

  int device() const { return device_ ? *device_ : current_device(); }

 private:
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

  void convert(const char* name, PyObject* value, Tensor& tensor) {
    const bool listed = item_ >= 0 && PyList_Check(value);
    if (listed) {
      TE_REQUIRE(PyList_GET_SIZE(value) == count_, name, " has ", PyList_GET_SIZE(value),
                 " tensors, expected ", count_);
      value = PyList_GET_ITEM(value, item_);
    }
    if (value == Py_None) return;
    if (sources_) sources_->push_back(value);
    const size_t operand = next_ - arguments_ - 1;
    if (item_ > 0 && !listed) return take_item(name, tensor = stacks_[operand]);
    if (!is_tensor(value)) wrong_type(name, value, "a tensor");
    const dlpack::TensorView view = borrow(value);
    TE_REQUIRE(view.device_type == kDlpackDeviceType, name, " is not on a device of the ",
               kPlatformName, " platform, which this core was built for");
    TE_REQUIRE(view.device_id == device_.value_or(view.device_id), name, " is on device ",
               view.device_id, ", but earlier operands are on device ", *device_);
    device_ = view.device_id;
    tensor = {view.address(), view.shape, view.strides, view.rank, view.dtype()};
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

  PyObject* const* arguments_;
  std::vector<PyObject*>* sources_;
  PyObject* const* next_ = nullptr;
  Py_ssize_t item_ = -1, count_ = 0;
  std::optional<int> device_;
  std::vector<Tensor> stacks_;  // by operand, as the first item read them
  std::vector<py::object> capsules_;
};

}  // namespace te
