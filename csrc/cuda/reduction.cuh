// A lane's running sum, or its running min or max with the edges that gave them, and how it is
// written.
#pragma once

#include "cuda/columns.cuh"

namespace edgefuse {
namespace {

using Argmax = Packed<int32_t, kLaneValues>;

template <Reduce kReduce>
struct Reduction {
  Floats best;
  Array<int32_t, kLaneValues> argmax;

  __device__ explicit Reduction(int first_edge = kNone) {
    EF_UNROLL
    for (int c = 0; c < kLaneValues; ++c) {
      best[c] = Extreme<kReduce>::kStart;
      argmax[c] = first_edge;
    }
  }
  __device__ void add(int c, float value, int edge) {
    Extreme<kReduce>::update(best[c], argmax[c], value, edge);
  }
  // `add` for a value that is not NaN. Compares and selects issue at half rate and would bound a
  // long row, so the argmax is moved by an IMAD with a factor of zero, which runs on another pipe.
  __device__ void add_non_nan(int c, float value, int edge) {
    const int zero = threadIdx.y;  // a zero that the compiler cannot fold
    const bool is_better = kReduce == Reduce::kMax ? value > best[c] : value < best[c];
    const bool replaces = is_better && edge != kNone;
    const int new_argmax = argmax[c] * zero + edge;
    best[c] = replaces ? value : best[c];
    argmax[c] = replaces ? new_argmax : argmax[c];
  }
  __device__ void merge(const Reduction& later) {
    EF_UNROLL
    for (int c = 0; c < kLaneValues; ++c) add(c, later.best[c], later.argmax[c]);
  }
};

template <>
struct Reduction<Reduce::kSum> {
  Floats sum{};

  __device__ explicit Reduction(int = kNone) {}
  __device__ void add(int c, float value, int) { sum[c] += value; }
  __device__ void merge(const Reduction& later) { sum.merge(later.sum); }
};

__device__ void write_sum(const Aggregate& call, const Columns& cols, int row, const Floats& sum,
                          float scale) {
  Floats out;
  EF_UNROLL
  for (int c = 0; c < kLaneValues; ++c) out[c] = sum[c] * scale;
  if (call.own_offset) {
    const Row own = cols.load(call.messages.x, row, true);
    const float factor = 1.0f + __ldg(call.own_offset);
    EF_UNROLL
    for (int c = 0; c < kLaneValues; ++c) out[c] += factor * own[c];
  }
  cols.store(call.out, row, out);
}

template <Reduce kReduce>
__device__ void write_row(const Aggregate& call, const Lane& lane, const Columns& cols,
                          const Reduction<kReduce>& state, float scale) {
  if constexpr (kReduce == Reduce::kSum) {
    write_sum(call, cols, lane.item.row, state.sum, scale);
  } else {
    Floats out;
    EF_UNROLL
    for (int c = 0; c < kLaneValues; ++c) out[c] = lane.length() > 0 ? state.best[c] * scale : 0.0f;
    cols.store(call.argmax, lane.item.row, state.argmax);
    cols.store(call.out, lane.item.row, out);
  }
}

}  // namespace
}  // namespace edgefuse
