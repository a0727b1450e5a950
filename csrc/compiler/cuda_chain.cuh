// Runs the stages of a chain on a tile of edges. See compiler/codegen/chains.py.
#pragma once

#include "compiler/cuda_tensor_cores.cuh"
#include "compiler/cuda_walk.cuh"

namespace edgefuse {

template <class Stage>
EF_METHOD int64_t task_of() {
  return (blockIdx.x * Stage::kThreads + threadIdx.x) / Stage::kLanes;
}

// Each group of lanes takes consecutive edges, a batch at a time. It has no branch for the end of
// the edges, so that the work on a batch can be interleaved.
template <int kRows, class Stage>
EF_METHOD void run_stage(Stage& stage, uint32_t first) {
  constexpr int kGroups = Stage::kThreads / Stage::kLanes, kEach = ceil_div(kRows, kGroups);
  constexpr int kBatch = Stage::kBatch < kEach ? Stage::kBatch : kEach;
  const int row = threadIdx.x / Stage::kLanes * kEach;
  if (kGroups > kRows && row >= kRows) return;
  stage.start(0);
#pragma unroll 1
  for (int done = 0; done < kEach; done += kBatch) {
    typename Stage::Ids ids[kBatch];
    typename Stage::Gathered gathered[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) ids[k] = stage.ids_at(first, row + done + k);
#pragma unroll
    for (int k = 0; k < kBatch; ++k) stage.gather(ids[k], gathered[k]);
#pragma unroll
    for (int k = 0; k < kBatch; ++k) stage.edge(ids[k], gathered[k]);
  }
}

// A tile's rows of a per-edge operand come into L2 while the tile before it is worked on.
template <int kRows, int kThreads, int kWidth, class T>
EF_METHOD void prefetch_rows(const T* table, uint32_t stride, uint32_t first, int64_t num_edges) {
  constexpr int kPerLine = 128 / sizeof(T), kLines = ceil_div(kWidth, kPerLine);
  for (int line = threadIdx.x; line < kRows * kLines; line += kThreads) {
    if (const uint32_t edge = first + line / kLines; edge < num_edges)
      prefetch(row_at(table, edge, stride) + line % kLines * kPerLine);
  }
}

}  // namespace edgefuse
