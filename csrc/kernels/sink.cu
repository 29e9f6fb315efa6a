#include <utility>

#include "kernels/sink.h"

namespace te {
namespace {

void check_quantized_forms(const Sink& s) {
  TE_REQUIRE(s.data || s.data_t, "a scaling needs data or data_t");
  for (const auto& [size, padded] : {std::pair{s.m, s.m_padded}, std::pair{s.n, s.n_padded}}) {
    TE_REQUIRE(size <= padded && padded <= round_up(size, kTile), "data is [", s.m_padded, ", ",
               s.n_padded, "], expected [", s.m, ", ", s.n, "] padded to multiples of up to 128");
  }
  const bool blocked = is_blocked(s.scaling);
  const bool by_rows = !blocked || s.data, by_columns = blocked && s.data_t;
  if (by_rows) check_scales("scale_inv", s.scale_inv, s.scaling, s.m_padded, s.n_padded);
  if (by_columns) check_scales("scale_inv_t", s.scale_inv_t, s.scaling, s.n_padded, s.m_padded);
  TE_REQUIRE(by_rows || !s.scale_inv, "scale_inv is given without data");
  TE_REQUIRE(by_columns || !s.scale_inv_t, "scale_inv_t goes with a block-scaled data_t");
  TE_REQUIRE(bool(s.scale) == (s.scaling == Scaling::kTensor), "scale goes with Scaling.TENSOR");
  TE_REQUIRE(s.amax || s.scaling != Scaling::kCurrent, "Scaling.CURRENT needs amax");
}

}  // namespace

SinkParams checked_params(const Sink& s) {
  if (s.scaling != Scaling::kNone) {
    check_quantized_forms(s);
  } else {
    TE_REQUIRE(!s.data && !s.data_t && !s.scale_inv && !s.scale_inv_t && !s.scale,
               "data and scales need a scaling");
  }
  TE_REQUIRE(bool(s.column_sum) == bool(s.partial_sums), "column_sum goes with partial_sums");
  TE_REQUIRE(!s.partial_sums || s.row_tiles == ceil_div(s.m, kTile), "partial_sums has ",
             s.row_tiles, " rows, expected ", ceil_div(s.m, kTile));
  return {{s.m, s.n},
          {s.m_padded, s.n_padded},
          s.out.data,
          s.data.as<uint8_t>(),
          s.data_t.as<uint8_t>(),
          s.scale_inv.data,
          s.scale_inv_t.data,
          s.scale.as<float>(),
          s.amax.as<float>(),
          s.partial_sums.as<float>(),
          s.scaling,
          s.format,
          s.power_of_two,
          s.epsilon};
}

SinkParams measuring_pass(SinkParams& final_pass) {
  SinkParams measure{final_pass.extent};
  final_pass.scale = measure.amax = std::exchange(final_pass.amax, nullptr);
  measure.backwards = true;
  return measure;
}

void finish_column_sum(const Sink& s, const Queue& queue) {
  if (s.column_sum) sum_columns(s.partial_sums.as<float>(), s.row_tiles, s.column_sum, queue);
}

}  // namespace te
