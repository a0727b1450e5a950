// The GPU's side of prefix.h. Each loop is one launch.
#pragma once

#include <cub/block/block_scan.cuh>

#include "sampling/prefix.h"

namespace edgefuse::sampling {

constexpr int kLoopThreads = 256;
constexpr int64_t kMostLoopThreads = 1 << 18;  // about what a large GPU holds at once

EF_STEP Word load_shared(const Word* place) { return __ldcg(place); }

// Returns what was there.
EF_STEP Word compare_and_swap(Word* place, Word expected, Word value) {
  return atomicCAS(place, expected, value);
}

EF_STEP void atomic_min(Word* place, Word value) { atomicMin(place, value); }

inline int64_t read_back(const int64_t* count, const Runtime& runtime) {
  const cudaStream_t stream = enter(runtime);
  int64_t value;
  check(cudaMemcpyAsync(&value, count, sizeof value, cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  return value;
}

template <class... Parameters, class... Arguments>
void launch_loop(void (*kernel)(Parameters...), int threads, int64_t bound, const Runtime& runtime,
                 const Arguments&... arguments) {
  const int blocks = ceil_div<int64_t>(std::clamp<int64_t>(bound, 1, kMostLoopThreads), threads);
  kernel<<<blocks, threads, 0, enter(runtime)>>>(arguments...);
  check(cudaGetLastError());
}

template <class Step>
void for_each(const Step& step, int64_t bound, const Runtime& runtime) {
  launch_loop(step_kernel<Step>, kLoopThreads, bound, runtime, step);
}

template <class First, class Second>
struct Both {
  First first;
  Second second;

  EF_STEP int64_t count() const { return first.count(); }
  EF_STEP void operator()(int64_t index) const { first(index), second(index); }
};

template <class First, class Second>
void for_each(const First& first, const Second& second, int64_t bound, const Runtime& runtime) {
  for_each(Both<First, Second>{first, second}, bound, runtime);
}

// Blocks scan the tiles, and the one that finishes last scans the tiles' sums.
template <class Step, class Sum>
__global__ __launch_bounds__(kScanTile) void scan_kernel(Step step, Prefix<Sum> prefix) {
  using BlockScan = cub::BlockScan<Sum, kScanTile, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename BlockScan::TempStorage storage;
  const int64_t count = step.count(), num_tiles = ceil_div<int64_t>(count, kScanTile);
  Sum before, sum;
  for (int64_t tile = blockIdx.x; tile < num_tiles; tile += gridDim.x) {
    const int64_t index = tile * kScanTile + threadIdx.x;
    const Sum value = index < count ? step(index) : 0;
    BlockScan(storage).ExclusiveSum(value, before, sum);
    if (index < count) prefix.in_tile[index] = before;
    if (threadIdx.x == 0) prefix.tiles[tile] = sum;
    __syncthreads();
  }

  bool is_last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = atomicInc(prefix.arrivals, gridDim.x - 1) == gridDim.x - 1;  // and wraps to zero
    __threadfence();
  }
  if (!__syncthreads_or(is_last)) return;

  Sum total = 0;
  for (int64_t first = 0; first < num_tiles; first += kScanTile) {
    const int64_t tile = first + threadIdx.x;
    const Sum value = tile < num_tiles ? __ldcg(prefix.tiles + tile) : 0;
    BlockScan(storage).ExclusiveSum(value, before, sum);
    if (tile < num_tiles) prefix.tiles[tile] = total + before;
    total += sum;
    __syncthreads();
  }
  if (threadIdx.x == 0) step.finish(total);
}

template <class Step, class Sum>
void scan(const Step& step, const Prefix<Sum>& prefix, int64_t bound, const Runtime& runtime) {
  launch_loop(scan_kernel<Step, Sum>, kScanTile, bound, runtime, step, prefix);
}

// A thread for each edge, which looks its row up.
template <class Step>
struct ByEdge {
  Step step;
  Prefix<int64_t> prefix;

  EF_STEP int64_t count() const { return step.count(); }
  EF_STEP void operator()(int64_t edge) const {
    const int64_t index = prefix.row_of(edge, step.num_rows());
    step(step.row(index), edge - prefix.before(index), edge);
  }
};

template <class Step>
void for_each_edge(const Step& step, const Prefix<int64_t>& prefix, int64_t bound,
                   const Runtime& runtime) {
  for_each(ByEdge<Step>{step, prefix}, bound, runtime);
}

}  // namespace edgefuse::sampling
