// The gradient of min and max as a scatter-add to the source of each output's argmax. It costs the
// same at any degree, and its sums are in fixed point, so their order does not matter.
//
// Neighbouring columns have different sources, so a row's atomics would each touch a sector of
// their own. So a strip's updates are transposed, added a column at a time, and transposed back.
// One column's sums stay in shared memory or, on a large graph, in L2.
#pragma once

#include "cuda/columns.cuh"
#include "cuda/fixed_point.cuh"

namespace edgefuse {
namespace {

constexpr int kScatterThreads = 256;
constexpr int kThreadUpdates = 4;
// The transpositions go through tiles of this shape.
constexpr int kTileColumns = 16;
constexpr int kTileRows = kScatterThreads * kThreadUpdates / kTileColumns;

struct alignas(8) Update {
  int source;  // kNone if there is nothing to add
  float value;
};
using Updates = Array<Update, kThreadUpdates>;

struct Strip {
  int first_column;
  int columns;
  Update* updates;  // [columns, num_dst]
  // [columns, num_src]: floats from shared memory, or else fixed-point sums, zero before and after.
  void* sums;

  __device__ float* floats() const { return static_cast<float*>(sums); }
  __device__ FixedPointSum* fixed() const { return static_cast<FixedPointSum*>(sums); }
};

// The updates of one column, in consecutive rows.
__device__ Updates find_updates(const ScatterToArgmax& call, int64_t first_row, int column) {
  int argmax[kThreadUpdates];
  Element grad[kThreadUpdates];
  EF_UNROLL
  for (int i = 0; i < kThreadUpdates; ++i) {
    const bool exists = first_row + i < call.num_dst && column < call.width;
    const int64_t index = (first_row + i) * call.width + column;
    argmax[i] = exists ? __ldcs(call.argmax + index) : kNone;
    grad[i] = exists ? call.grad_out[index] : Element{};
  }
  Updates updates;
  EF_UNROLL
  for (int i = 0; i < kThreadUpdates; ++i) {
    const bool exists = argmax[i] != kNone;
    const int source = exists ? call.by_dst.neighbour(argmax[i]) : kNone;
    const float value = head_scalar(call.weight, argmax[i], 1, 0, exists, 1.0f) * to_float(grad[i]);
    updates[i] = {value == 0.0f ? kNone : source, value};
  }
  return updates;
}

// The tiles of one row are in consecutive blocks, which then find its edges' ids in L2.
struct TilePlace {
  int64_t top;
  int left;

  __device__ explicit TilePlace(const Strip& strip) {
    const unsigned across = ceil_div(strip.columns, kTileColumns);
    top = int64_t{blockIdx.x / across} * kTileRows, left = blockIdx.x % across * kTileColumns;
  }
};

// Calls visit(row, column, index) for this thread's places in its block's tile, where `index` is
// into [columns, num_rows]. Neighbouring lanes get neighbouring rows.
template <class Visit>
__device__ void down_columns(int64_t num_rows, const Strip& strip, Visit visit) {
  const int row = threadIdx.x % kTileRows;
  const auto [top, left] = TilePlace(strip);
  if (top + row >= num_rows) return;
  EF_UNROLL
  for (int i = 0; i < kThreadUpdates; ++i) {
    const int column = (i * kScatterThreads + threadIdx.x) / kTileRows;
    if (left + column < strip.columns) visit(row, column, (left + column) * num_rows + top + row);
  }
}

__global__ __launch_bounds__(kScatterThreads) void list_updates(ScatterToArgmax call, Strip strip) {
  pdl_wait();
  __shared__ Update tile[kTileColumns][kTileRows + 1];
  const int column = threadIdx.x % kTileColumns, row = threadIdx.x / kTileColumns * kThreadUpdates;
  const auto [top, left] = TilePlace(strip);
  const Updates updates = find_updates(call, top + row, strip.first_column + left + column);
  EF_UNROLL
  for (int i = 0; i < kThreadUpdates; ++i) tile[column][row + i] = updates[i];
  __syncthreads();
  down_columns(call.num_dst, strip, [&](int row, int column, int64_t index) {
    strip.updates[index] = tile[column][row];
  });
}

// Calls visit(source, value) for this thread's share of the block's column, from `first_row` on.
template <int kCount, class Visit>
__device__ void visit_updates(const ScatterToArgmax& call, const Strip& strip, int64_t first_row,
                              Visit visit) {
  const auto* updates = reinterpret_cast<const int2*>(strip.updates + blockIdx.y * call.num_dst);
  int2 held[kCount];
  EF_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const int64_t row = first_row + i * blockDim.x + threadIdx.x;
    held[i] = row < call.num_dst ? __ldcg(updates + row) : make_int2(kNone, 0);
  }
  EF_UNROLL
  for (const int2 update : held) {
    if (update.x != kNone) visit(update.x, __int_as_float(update.y));
  }
}

// A block sums `num_sources` consecutive sources in one column, and reads all of its updates.
__global__ __launch_bounds__(kLargestBlock) void sum_in_shared(ScatterToArgmax call, Strip strip,
                                                               int num_sources) {
  constexpr int kInFlight = 8;
  extern __shared__ FixedPointSum sums[];
  const int first_source = blockIdx.x * num_sources;
  const int count = min(num_sources, static_cast<int>(call.num_src) - first_source);
  const auto pass = [&](auto take) {
    __syncthreads();
    for (int64_t row = 0; row < call.num_dst; row += kInFlight * blockDim.x) {
      visit_updates<kInFlight>(call, strip, row, [&](int source, float value) {
        const int own = source - first_source;
        if (own >= 0 && own < count) take(own, value);
      });
    }
  };
  for (int own = threadIdx.x; own < count; own += blockDim.x) sums[own] = {};
  pdl_wait();
  pass([&](int own, float value) { sums[own].fit(value); });
  pass([&](int own, float value) { sums[own].add<true>(value, call.num_dst); });
  __syncthreads();
  float* const out = strip.floats() + blockIdx.y * call.num_src + first_source;
  for (int own = threadIdx.x; own < count; own += blockDim.x)
    out[own] = sums[own].value(call.num_dst);
}

// One of the two passes. The blocks of a column start together, so its sums stay in L2.
template <bool kAdds>
__global__ __launch_bounds__(kScatterThreads) void sum_in_l2(ScatterToArgmax call, Strip strip) {
  pdl_wait();
  const int64_t first_row = int64_t{blockIdx.x} * kThreadUpdates * kScatterThreads;
  visit_updates<kThreadUpdates>(call, strip, first_row, [&](int source, float value) {
    FixedPointSum& sum = strip.fixed()[blockIdx.y * call.num_src + source];
    kAdds ? sum.add<false>(value, call.num_dst) : sum.fit(value);
  });
}

template <bool kFromShared>
__global__ __launch_bounds__(kScatterThreads) void write_rows(ScatterToArgmax call, Strip strip) {
  pdl_wait();
  __shared__ float tile[kTileColumns][kTileRows + 1];
  down_columns(call.num_src, strip, [&](int row, int column, int64_t index) {
    tile[column][row] =
        kFromShared ? strip.floats()[index] : strip.fixed()[index].value(call.num_dst);
  });
  __syncthreads();
  if constexpr (!kFromShared) {
    down_columns(call.num_src, strip, [&](int, int, int64_t index) { strip.fixed()[index] = {}; });
  }
  const auto [top, left] = TilePlace(strip);
  const int column = threadIdx.x % kTileColumns, in_strip = left + column;
  EF_UNROLL
  for (int i = 0; i < kThreadUpdates; ++i) {
    const int row = (i * kScatterThreads + threadIdx.x) / kTileColumns;
    if (top + row >= call.num_src || in_strip >= strip.columns) return;
    call.grad_x[(top + row) * call.width + strip.first_column + in_strip] =
        to_element(tile[column][row]);
  }
}

}  // namespace
}  // namespace edgefuse
