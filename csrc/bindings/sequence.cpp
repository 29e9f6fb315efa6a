// `record` runs an op and keeps its checked operands. A `Sequence` launches such ops again, on
// tensors with the same layouts, so that only their addresses have to be read.

#include "bindings/sequence.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <deque>
#include <functional>
#include <variant>

#include "bindings/reader.h"
#include "ops.h"

namespace te {
namespace {

// All that an op's checks, and its choice of a kernel, know about a tensor.
class Layout {
 public:
  explicit Layout(const dlpack::TensorView& view)
      : shape_(view.shape, view.shape + view.rank),
        strides_(view.strides, view.strides + view.rank),
        dtype_(view.dtype()),
        device_(view.device_id) {
    // BLASLt looks at up to 256 bytes. The host loop does not, and its allocators give fewer.
    const uintptr_t most = kDlpackDeviceType == dlpack::kCpu ? 16 : 256;
    const uintptr_t bits = reinterpret_cast<uintptr_t>(view.address()) | most;
    alignment_ = bits & -bits;
    is_empty_ = std::count(shape_.begin(), shape_.end(), 0);
  }

  bool fits(const dlpack::TensorView& view) const {
    return view.device_type == kDlpackDeviceType && view.device_id == device_ &&
           view.dtype() == dtype_ && size_t(view.rank) == shape_.size() &&
           (view.strides || !view.rank) && (view.data || is_empty_) &&
           std::equal(shape_.begin(), shape_.end(), view.shape) &&
           std::equal(strides_.begin(), strides_.end(), view.strides) &&
           reinterpret_cast<uintptr_t>(view.address()) % alignment_ == 0;
  }

  // Gives a view of the whole tensor, or of one item of a stack, sizes that outlive the tensor.
  void lend_to(Tensor& tensor) const {
    const size_t skipped = shape_.size() - tensor.rank;
    tensor.shape = shape_.data() + skipped, tensor.strides = strides_.data() + skipped;
  }

 private:
  std::vector<int64_t> shape_, strides_;
  DType dtype_;
  int device_;
  uintptr_t alignment_;
  bool is_empty_;
};

template <class Op, class Function>
void for_each_tensor(Op& op, Function&& function) {
  op.visit([&](const char*, auto& field) {
    if constexpr (std::is_same_v<decltype(field), Tensor&>) {
      if (field) function(field);
    }
  });
}

template <class Op, class Function>
void for_each_tensor(std::vector<Op>& batch, Function&& function) {
  for (Op& op : batch) for_each_tensor(op, function);
}

// An op, less the addresses of its tensors. Those are numbered in the order of `visit`.
struct Recorded {
  int device;
  std::deque<Layout> layouts;      // which stay where they are, since the op points into them
  std::vector<ptrdiff_t> offsets;  // of the items of a stack
  std::function<void(char* const* addresses, const size_t* places, const Queue&)> launch;
};

template <class Op>
py::tuple record_op(const py::tuple& operands) {
  std::vector<PyObject*> sources;
  Reader reader(PySequence_Fast_ITEMS(operands.ptr()), &sources);
  auto op = reader.read_all<Op>(operands.size());
  const Queue queue = current_queue(reader.device());
  const DeviceGuard guard(queue.device);
  launch(op, queue);

  const auto recorded = std::make_shared<Recorded>();
  recorded->device = queue.device;
  py::list tensors;
  for_each_tensor(op, [&](Tensor& tensor) {
    PyObject* const source = sources[tensors.size()];
    const dlpack::TensorView view = reader.borrow(source);
    recorded->layouts.emplace_back(view).lend_to(tensor);
    recorded->offsets.push_back(tensor.as<char>() - view.address());
    tensors.append(py::handle(source));
  });
  recorded->launch = [op, offsets = recorded->offsets.data()](
                         char* const* addresses, const size_t* places, const Queue& queue) {
    auto own = op;
    size_t i = 0;
    for_each_tensor(own, [&](Tensor& t) { t.data = addresses[places[i]] + offsets[i], ++i; });
    launch(own, queue);
  };
  return py::make_tuple(recorded, tensors);
}

// Returns the recorded op, and its tensors.
py::tuple record(const std::string& name, const py::tuple& operands) {
#define TE_RECORD(Op) \
  if (name == Op::kName) return record_op<Op>(operands);
  TE_FOR_EACH_OP(TE_RECORD)
  throw std::invalid_argument(join("there is no op named ", name));
}

// Works on a list of tensors, by their places in it. It holds no tensor itself, and a run changes
// nothing in it, so threads can share one.
class Sequence {
 public:
  // `function(*arguments)` gives the tensor, in the layout that later ops were recorded with.
  void allocate(size_t place, py::object function, py::tuple arguments) {
    know(place);
    steps_.push_back(Allocate{place, std::move(function), std::move(arguments)});
  }

  // Makes a place stand for a part of another's memory. The list gets no tensor for it.
  void carve(size_t place, size_t whole, size_t offset) {
    TE_REQUIRE(!know(whole), "place ", whole, " has not been allocated");
    know(place);
    steps_.push_back(Carve{place, whole, offset});
  }

  void launch(std::shared_ptr<Recorded> op, std::vector<size_t> places) {
    TE_REQUIRE(places.size() == op->layouts.size(), "got ", places.size(), " places, expected ",
               op->layouts.size());
    for (size_t i = 0; i < places.size(); ++i) {
      if (know(places[i])) inputs_.emplace_back(places[i], op->layouts[i]);
    }
    device_ = op->device;
    steps_.push_back(Launch{std::move(op), std::move(places)});
  }

  void drop(size_t place) {
    known_.resize(std::max(known_.size(), place + 1));
    steps_.push_back(Drop{place});
  }

  // False, with nothing done, if a tensor is not like the one that was recorded.
  bool run(const py::list& tensors) const {
    TE_REQUIRE(tensors.size() >= known_.size(), "the list is too short");
    std::vector<char*> addresses(known_.size());
    for (const auto& [place, layout] : inputs_) {
      Reader reader;
      PyObject* const tensor = PyList_GET_ITEM(tensors.ptr(), place);
      if (!is_tensor(tensor)) return false;
      const dlpack::TensorView view = reader.borrow(tensor);
      if (!layout.fits(view)) return false;
      addresses[place] = view.address();
    }
    const Queue queue = current_queue(device_);
    const DeviceGuard guard(device_);
    for (const Step& step : steps_) {
      if (const auto* s = std::get_if<Allocate>(&step)) {
        const auto tensor = py::reinterpret_steal<py::object>(
            PyObject_Call(s->function.ptr(), s->arguments.ptr(), nullptr));
        if (!tensor) throw py::error_already_set();
        addresses[s->place] = Reader().borrow(tensor.ptr()).address();
        tensors[s->place] = tensor;
      } else if (const auto* s = std::get_if<Carve>(&step)) {
        addresses[s->place] = addresses[s->whole] + s->offset;
      } else if (const auto* s = std::get_if<Launch>(&step)) {
        s->op->launch(addresses.data(), s->places.data(), queue);
      } else {
        tensors[std::get<Drop>(step).place] = py::none();
      }
    }
    return true;
  }

 private:
  struct Allocate {
    size_t place;
    py::object function;
    py::tuple arguments;
  };
  struct Carve {
    size_t place, whole, offset;
  };
  struct Launch {
    std::shared_ptr<Recorded> op;
    std::vector<size_t> places;
  };
  struct Drop {
    size_t place;
  };
  using Step = std::variant<Allocate, Carve, Launch, Drop>;

  // True if no step so far has had this place's address.
  bool know(size_t place) {
    known_.resize(std::max(known_.size(), place + 1));
    return !std::exchange(known_[place], true);
  }

  std::vector<Step> steps_;
  std::vector<std::pair<size_t, Layout>> inputs_;
  std::vector<char> known_;
  int device_ = 0;
};

}  // namespace

void add_sequences(py::module_& module) {
  py::class_<Recorded, std::shared_ptr<Recorded>>(module, "Recorded", py::module_local());
  py::class_<Sequence>(module, "Sequence", py::module_local())
      .def(py::init())
      .def("allocate", &Sequence::allocate)
      .def("carve", &Sequence::carve)
      .def("launch", &Sequence::launch)
      .def("drop", &Sequence::drop)
      .def("run", &Sequence::run);
  module.def("record", record);
}

}  // namespace te
