// A lane's running sum, or its running min or max with the edges that gave them.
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

}  // namespace
}  // namespace edgefuse
