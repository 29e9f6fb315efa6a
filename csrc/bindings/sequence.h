// Several allocations and launches in one call from Python, for a pass that keeps coming.
#pragma once

#include <pybind11/pybind11.h>

namespace te {

void add_sequences(pybind11::module_& module);

}  // namespace te
