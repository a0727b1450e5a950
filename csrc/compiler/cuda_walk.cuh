// Runs a generated kernel on the GPU: a group of lanes for each task.
// compiler/codegen/kernel.py explains the kernel's methods.
#pragma once

#include "compiler/cuda_functions.cuh"
#include "compiler/walk.h"

#define EF_TABLE __device__ const
// The vectors of features that this lane holds. See `Layout` in compiler/codegen/lanes.py.
#define EF_FOR_EACH_VECTOR(start, size, vector, copies, rounds) \
  for (int round = 0; round < rounds; ++round)                  \
    if (const int first = start + (round * kLanes + group.lane) / copies * vector; first < size)
#define EF_FOR_EACH_STEP(vector) _Pragma("unroll") for (int step = 0; step < vector; ++step)

#define EF_ENTRY_POINT(name, Kernel, Arguments, Real, walk)                         \
  extern "C" __global__ void __launch_bounds__(Kernel::kThreads, Kernel::kBlocks)   \
      name(const __grid_constant__ Arguments call) {                                \
    __shared__ Real shared[Kernel::kThreads / Kernel::kLanes][Kernel::kSharedSize]; \
    Kernel kernel{call, {}, shared[threadIdx.x / Kernel::kLanes]};                  \
    walk(kernel);                                                                   \
  }
#define EF_ENTRY_POINTS(...)                           \
  EF_ENTRY_POINT(edgefuse_pass, __VA_ARGS__, run_task) \
  EF_ENTRY_POINT(edgefuse_merge, __VA_ARGS__, merge_hubs)

namespace edgefuse {

template <int kLanes>
struct Group {
  const int lane = threadIdx.x % kLanes;
  const uint32_t mask = (0xffffffffu >> (32 - kLanes)) << (threadIdx.x % 32 / kLanes * kLanes);

  EF_METHOD void sync() const { __syncwarp(mask); }

  // A butterfly over runs of kRun lanes, in which each kCopies neighbours hold the same value.
  template <class Combine, int kCopies, int kRun, class Real>
  EF_METHOD Real fold(Real value) const {
#pragma unroll
    for (int distance = kCopies; distance < kRun; distance *= 2)
      value = Combine::of(value, __shfl_xor_sync(mask, value, distance));
    return value;
  }
};

// A group's share of the work: every `step`th index from its `number` up to `end`.
struct Task {
  uint32_t number, end, step;

  // The plan lists long items first, so a stride over all of it gives each task the same mix.
  template <class Kernel>
  EF_METHOD static Task of(int64_t count) {
    constexpr uint32_t kGroups = Kernel::kThreads / Kernel::kLanes;
    const uint32_t number = blockIdx.x * kGroups + threadIdx.x / Kernel::kLanes;
    return {number, uint32_t(count), gridDim.x * kGroups};
  }
};

// The edges whose rows a lane has in flight together. Past the end, the last edge stands in.
template <class Kernel>
struct Batch {
  static constexpr int kSize = Kernel::kBatch;
  typename Kernel::Ids ids[kSize];

  EF_METHOD void read(const Kernel& kernel, uint32_t position, uint32_t end, uint32_t step = 1) {
    if (position >= end) return;
#pragma unroll
    for (int k = 0; k < kSize; ++k) {
      ids[k] = kernel.ids_at(end - position > k * step ? position + k * step : end - 1);
    }
  }

  // `read_next` runs while the rows are on their way, and may replace the ids.
  template <class ReadNext>
  EF_METHOD void visit(Kernel& kernel, uint32_t left, uint32_t step, ReadNext read_next) {
    const Batch own = *this;
    typename Kernel::Gathered gathered[kSize];
#pragma unroll
    for (int k = 0; k < kSize; ++k) kernel.gather(own.ids[k], gathered[k]);
    read_next();
#pragma unroll
    for (int k = 0; k < kSize; ++k) {
      if (k == 0 || left > k * step) kernel.edge(own.ids[k], gathered[k]);
    }
  }
};

// A gather waits for an id, and that for an item. So both are read ahead, also across items.
template <class Kernel>
EF_METHOD void visit_items(Kernel& kernel, const Task& task) {
  const auto item_at = [&](uint32_t index) {
    return index < task.end ? kernel.call.walk.items[index] : Item::unused();
  };
  Item item = item_at(task.number);
  Batch<Kernel> batch;
  batch.read(kernel, item.begin, item.end);
  for (uint32_t index = task.number + task.step; item.row != kNone; index += task.step) {
    const Item next = item_at(index);
    kernel.start(item.row);
    if (item.begin == item.end) batch.read(kernel, next.begin, next.end);
#pragma unroll 1
    for (int32_t left = item.end - item.begin; left > 0; left -= batch.kSize) {
      batch.visit(kernel, left, 1, [&] {
        const bool is_last = left <= batch.kSize;
        batch.read(kernel, is_last ? next.begin : item.end - left + batch.kSize,
                   is_last ? next.end : item.end);
      });
    }
    item.slot == kNone ? kernel.finish(item.row) : kernel.save(item.slot);
    item = next;
  }
}

template <class Kernel>
EF_METHOD void visit_edges(Kernel& kernel, const Task& task) {
  Batch<Kernel> batch;
  const uint32_t step = batch.kSize * task.step;
  batch.read(kernel, task.number, task.end, task.step);
#pragma unroll 1
  for (uint32_t position = task.number; position < task.end; position += step) {
    batch.visit(kernel, task.end - position, task.step,
                [&] { batch.read(kernel, position + step, task.end, task.step); });
  }
}

template <class Kernel>
EF_METHOD void run_task(Kernel& kernel) {
  const Task task = Task::of<Kernel>(kernel.call.walk.count);
  kernel.setup(task.number);
  if constexpr (Kernel::kOver == Over::kRows) {
    for (uint32_t row = task.number; row < task.end; row += task.step) kernel.finish(row);
  } else if constexpr (Kernel::kOver == Over::kEdges) {
    visit_edges(kernel, task);
  } else {
    visit_items(kernel, task);
  }
  kernel.close(task.number);
}

// A second launch, over the items that may be chunks.
template <class Kernel>
EF_METHOD void merge_hubs(Kernel& kernel) {
  if constexpr (Kernel::kOver == Over::kGroups) {
    const auto& walk = kernel.call.walk;
    const Task task = Task::of<Kernel>(walk.num_slots);
    kernel.setup(walk.num_tasks + task.number);
    for (uint32_t index = task.number; index < task.end; index += task.step) {
      const Item item = walk.items[index];
      if (item.slot == kNone) break;
      const Slots slots = walk.slots_to_merge(item);
      if (slots.count == 0) continue;
      kernel.start(item.row);
#pragma unroll 4
      for (int32_t chunk = 0; chunk < slots.count; ++chunk) kernel.merge(slots.first + chunk);
      kernel.finish(item.row);
    }
    kernel.close(walk.num_tasks + task.number);
  }
}

}  // namespace edgefuse
