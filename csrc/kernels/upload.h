// The host's integers to the device, as a kernel's arguments. That needs no pinned buffer, takes
// the host a fraction of a copy's time, and a graph keeps the values.
#pragma once

#include <vector>

#include "operands.h"

namespace te {

struct Upload {
  static constexpr const char* kName = "upload";
  static constexpr bool kBatched = false;
  static constexpr int kOperands = 2;
  Tensor out;
  std::vector<int64_t> values;

  template <class Visitor>
  void visit(Visitor&& visitor) {
    visitor("out", out);
    visitor("values", values);
  }
  void check() const {
    Expect("out", out, false).dtype(DType::kInt64).dense().shape("values", int64_t(values.size()));
  }
};

void launch(const Upload& op, const Queue& queue);

}  // namespace te
