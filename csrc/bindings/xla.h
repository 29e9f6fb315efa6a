// The XLA FFI binding. It lives in the Python module, which hands its handlers to JAX.
#pragma once

#include <pybind11/pybind11.h>

namespace te {

void add_xla_functions(pybind11::module_& module);

}  // namespace te
