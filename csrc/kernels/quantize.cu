// Casts to FP8, of one tensor or of several in a launch.

#include "kernels/sink.h"

namespace te {
namespace {

template <class T>
struct Read : ProducerOf<T> {
  const T* x;

  TE_DEVICE void fill(const Place& at, const Extent& extent, Patch<T>& patch) const {
    extent.of(x).load(at.row, at.column, patch);
  }
};

constexpr int kTensorsPerLaunch = 24;

struct Batch {
  const void* x[kTensorsPerLaunch];
  SinkParams sinks[kTensorsPerLaunch];
  unsigned first_tile[kTensorsPerLaunch + 1];
  int count;

  void add(const void* values, const SinkParams& sink) {
    const int64_t end = first_tile[count] + sink.tiles();
    TE_REQUIRE(end < int64_t{1} << 31, "the tensors are too large for one launch");
    x[count] = values, sinks[count] = sink;
    first_tile[++count] = end;
  }
};

template <class T>
TE_KERNEL(kTileThreads, Read<T>::kResidentBlocks)
void quantize_many_kernel(TE_PARAMS Batch batch) {
  const unsigned tile = block_number(batch.sinks[0].backwards);
  int i = 0;
  while (tile >= batch.first_tile[i + 1]) ++i;
  const Read<T> read{{}, static_cast<const T*>(batch.x[i])};
  drain_tile(read, batch.sinks[i], tile - batch.first_tile[i]);
}

void quantize(const Tensor& x, const Sink& sink, const Queue& queue) {
  with_type(sink.dtype, [&](auto type) {
    using T = decltype(type);
    drain(Read<T>{{}, x.as<T>()}, sink, queue);
  });
}

// Neighbours in memory, such as the amaxes of a mixture's experts, share a call.
void zero_amaxes(const std::vector<SinkParams>& sinks, const Queue& queue) {
  for (size_t first = 0, end = 0; first < sinks.size(); first = end) {
    ++end;
    while (end < sinks.size() && sinks[end].amax == sinks[end - 1].amax + 1) ++end;
    zero_async(sinks[first].amax, (end - first) * sizeof(float), queue);
  }
}

}  // namespace

void launch(const Quantize& a, const Queue& queue) { quantize(a.x, a, queue); }

void quantize_out(const Sink& sink, const Queue& queue) {
  if (!sink.data && !sink.data_t && !sink.amax && !sink.column_sum) return;
  Sink rest = sink;
  rest.out = {};
  quantize(sink.out, rest, queue);
}

void launch(const std::vector<QuantizeMany>& all, const Queue& queue) {
  std::vector<SinkParams> params;
  for (const QuantizeMany& a : all) {
    TE_REQUIRE(a.dtype == all[0].dtype, "x holds tensors of several dtypes");
    params.push_back(checked_params(a));
  }
  const bool measures = !all.empty() && all[0].scaling == Scaling::kCurrent;
  if (measures) zero_amaxes(params, queue);
  for (size_t first = 0; first < all.size(); first += kTensorsPerLaunch) {
    Batch measure{}, cast{};
    for (size_t i = first; i < all.size() && cast.count < kTensorsPerLaunch; ++i) {
      if (measures) measure.add(all[i].x.data, measuring_pass(params[i]));
      cast.add(all[i].x.data, params[i]);
    }
    with_type(all[0].dtype, [&](auto type) {
      for (const Batch* batch : {&measure, &cast}) {
        const int64_t tiles = batch->first_tile[batch->count];
        run(quantize_many_kernel<decltype(type)>, tiles, kTileThreads, queue, *batch);
      }
    });
  }
  for (const QuantizeMany& a : all) finish_column_sum(a, queue);
}

}  // namespace te
