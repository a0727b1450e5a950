// Adds up the tasks' rows of `totals`, in a fixed order. See walk.h.
#pragma once

#include "common/portable.h"

namespace edgefuse {

template <class Real>
struct Total {
  const Real* rows;
  int64_t num_rows, stride, size;
  Real* result;
};

// A block of 1,024 threads takes eight columns, which are one sector of a row.
template <class Real>
__device__ void add_rows(const Total<Real>& call) {
  constexpr int kColumns = 8, kShares = 128;
  __shared__ Real sums[kShares * kColumns];
  const int column = blockIdx.x * kColumns + threadIdx.x % kColumns;
  Real sum = 0;
  constexpr int kInFlight = 16;
  for (int first = threadIdx.x / kColumns; first < call.num_rows; first += kInFlight * kShares) {
    Real terms[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const int row = first + k * kShares;
      terms[k] =
          row < call.num_rows && column < call.size ? call.rows[row * call.stride + column] : 0;
    }
#pragma unroll
    for (const Real term : terms) sum += term;
  }
  for (int half = kShares * kColumns / 2; half >= kColumns; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x < half) sum += sums[threadIdx.x + half];
  }
  if (threadIdx.x < kColumns && column < call.size) call.result[column] = sum;
}

extern "C" __global__ void __launch_bounds__(1024) edgefuse_total4(const Total<float> call) {
  add_rows(call);
}
extern "C" __global__ void __launch_bounds__(1024) edgefuse_total8(const Total<double> call) {
  add_rows(call);
}

}  // namespace edgefuse
