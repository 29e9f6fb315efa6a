// The Python binding: one function for each row of the op table, and those of gemm.h and upload.h.
//
// The ops skip pybind11's overload dispatch, which would cost more than all the rest of a call.

#include "bindings/reader.h"
#include "bindings/sequence.h"
#include "bindings/xla.h"
#include "gemm/gemm.h"
#include "kernels/upload.h"
#include "ops.h"

namespace te {
namespace {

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

template <class Op>
void invoke(PyObject* const* arguments, Py_ssize_t count) {
  Reader reader(arguments);
  const auto op = reader.read_all<Op>(count);
  const Queue queue = current_queue(reader.device());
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

py::tuple version_of_blas(int device, uintptr_t stream) {
  const auto [major, minor, patch] = blas_version({device, reinterpret_cast<void*>(stream)});
  return py::make_tuple(major, minor, patch);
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
  namespace py = pybind11;
  module.doc() = "The native ops. Their operands are in transformer_engine/common/_op_table.py.";
  if (PyModule_AddFunctions(module.ptr(), te::methods)) throw py::error_already_set();
  te::unsupported_error =
      py::register_local_exception<te::Unsupported>(module, "Unsupported", PyExc_RuntimeError);
  module.attr("platform") = te::kPlatformName;
  module.attr("runtime_major") = te::kRuntimeMajor;
  module.attr("targets") = TE_TARGETS;
  module.attr("blas_name") = te::kBlasName;
  module.def("blas_version", te::version_of_blas, py::arg("device") = 0, py::arg("stream") = 0);
  module.attr("gemm_algorithms") = te::kGemmAlgorithms;
  module.def("is_capturing", te::stream_is_capturing);
  module.def("connect", te::connect);
  te::add_sequences(module);
  te::add_xla_functions(module);
#ifdef TE_PLATFORM_HOST
  module.def("set_wave_size", te::set_wave_size);
#endif
}
