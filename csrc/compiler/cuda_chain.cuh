// Runs the stages of a chain on a tile of edges. See compiler/codegen/chains.py.
//
// All warps of a block are in the same phase, so none can hide another's wait for memory. Hence ids
// arrive a tile ahead, and a stage's rows are gathered during the products before it.
#pragma once

#include "compiler/cuda_tile.cuh"
#include "compiler/cuda_walk.cuh"

namespace edgefuse {

#ifdef __CUDA_ARCH__  // otherwise the tests emulate these
EF_METHOD void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

EF_METHOD void copy_later(int32_t* shared, const int32_t* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)), "l"(global)
               : "memory");
}

EF_METHOD void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#endif

// Past the last edge, that one stands in. So a stage has no branch, and can interleave its edges.
struct TileOfEdges {
  uint32_t first, last;
  int32_t* ids;  // in shared memory, one vector after another

  EF_METHOD uint32_t edge(uint32_t row) const { return first + row < last ? first + row : last; }
  EF_METHOD bool has(uint32_t row) const { return first + row <= last; }

  template <int kRows>
  EF_METHOD void fetch_ids(int place, const int32_t* vector) const {
    if (threadIdx.x < kRows)
      copy_later(ids + place * kRows + threadIdx.x, vector + edge(threadIdx.x));
  }

  // Of a per-edge operand, into L2.
  template <int kRows, int kThreads, int kWidth, class T>
  EF_METHOD void prefetch_rows(const T* table, uint32_t stride) const {
    constexpr uint32_t kPerLine = 128 / sizeof(T), kLines = ceil_div<uint32_t>(kWidth, kPerLine);
#pragma unroll
    for (uint32_t done = 0; done < kRows * kLines; done += kThreads) {
      if (const uint32_t line = done + threadIdx.x; line < kRows * kLines)
        prefetch(row_at(table, edge(line / kLines), stride) + line % kLines * kPerLine);
    }
  }
};

// Copies a part of a stage's state from or to shared memory.
template <bool kSaves, int kLanes, int kSlots>
EF_METHOD void exchange(float (&state)[kSlots], float* kept) {
  float* const own = kept + threadIdx.x % kLanes * 4;
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    float& place = own[slot / 4 * 4 * kLanes + slot % 4];
    if (!kSaves) state[slot] = place;
    if (kSaves && threadIdx.x < kLanes) place = state[slot];
  }
}

// Each group of lanes takes consecutive edges, a batch at a time.
template <class Kernel, int kRows>
struct Stage {
  static constexpr int kGroups = Kernel::kThreads / Kernel::kLanes;
  static constexpr int kEach = ceil_div(kRows, kGroups);
  static constexpr int kBatch = Kernel::kBatch < kEach ? Kernel::kBatch : kEach;
  Kernel kernel;
  float* const kept;  // what is the same for all edges; in registers it would crowd out the sums
  typename Kernel::Gathered gathered[kBatch];

  EF_METHOD static int64_t task() { return blockIdx.x * kGroups + threadIdx.x / Kernel::kLanes; }
  EF_METHOD static uint32_t first_row() { return threadIdx.x / Kernel::kLanes * kEach; }
  EF_METHOD static bool is_idle() { return kGroups > kRows && first_row() >= kRows; }

  EF_METHOD void setup() {
    kernel.setup(task());
    kernel.start(0);
    kernel.template exchange_constants<true>(kept);
  }

  EF_METHOD void gather(const TileOfEdges& tile, int done = 0) {
    const uint32_t row = is_idle() ? 0 : first_row() + done;
#pragma unroll
    for (int k = 0; k < kBatch; ++k) kernel.gather(kernel.ids_at(tile, row + k), gathered[k]);
  }

  // After `gather`.
  EF_METHOD void run(const TileOfEdges& tile) {
    if (is_idle()) return;
    kernel.template exchange_constants<false>(kept);
#pragma unroll 1
    for (int done = 0;;) {
#pragma unroll
      for (int k = 0; k < kBatch; ++k)
        kernel.edge(kernel.ids_at(tile, first_row() + done + k), gathered[k]);
      if ((done += kBatch) == kEach) break;
      gather(tile, done);
    }
  }

  EF_METHOD void close() { kernel.close(task()); }
};

}  // namespace edgefuse
