// Runs a generated kernel on PyTorch's threads. Results do not depend on the number of threads.
// compiler/codegen/kernel.py explains the kernel's methods.
#pragma once

#include "compiler/cpu_functions.h"
#include "compiler/walk.h"

#define EF_TABLE static const
// Feature `first + step`. A broadcast or a slice steps evenly within a run.
#define EF_FOR_EACH_FEATURE(size, run)            \
  for (int first = 0; first < size; first += run) \
  _Pragma("omp simd") for (int step = 0; step < run; ++step)

namespace edgefuse {

// torch_parallel_for, of PyTorch's stable ABI.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                void (*work)(int64_t, int64_t, void*), void* context);

constexpr int64_t kPrefetchDistance = 4;  // edges

template <class T>
EF_INLINE T* row_at(T* table, int64_t row, int64_t stride) {
  return table + row * stride;
}

template <int kFeatures, class T>
EF_INLINE void fetch(const T* row) {
  constexpr int kBytes = kFeatures * sizeof(T) < 1024 ? kFeatures * sizeof(T) : 1024;
  for (int byte = 0; byte < kBytes; byte += 64)
    __builtin_prefetch(reinterpret_cast<const char*>(row) + byte);
}

// Calls visit(kernel, index, task) for each index below `count`. Threads take tasks as they become
// free, because rows differ widely in length.
template <class Kernel, class Arguments, class Visit>
void for_each(const Arguments& call, int64_t count, int64_t first_task, int64_t num_tasks,
              ParallelFor parallel_for, Visit visit) {
  int64_t next = 0;
  auto work = [&] {
    Kernel* const kernel = new Kernel(call);  // its arrays may be too large for a stack
    for (int64_t task; (task = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < num_tasks;) {
      const int64_t begin = task * count / num_tasks, end = (task + 1) * count / num_tasks;
      kernel->setup(first_task + task);
      for (int64_t index = begin; index < end; ++index) visit(*kernel, index, first_task + task);
      kernel->close(first_task + task);
    }
    delete kernel;
  };
  const auto run = [](int64_t, int64_t, void* work_) { (*static_cast<decltype(work)*>(work_))(); };
  parallel_for(0, num_tasks, 1, run, &work);
}

template <class Kernel>
__attribute__((noinline)) void start_row(Kernel& kernel, int64_t row) {
  kernel.start(row);
}

template <class Kernel>
__attribute__((noinline)) void finish_row(Kernel& kernel, int64_t row) {
  kernel.finish(row);
}

template <class Kernel, class Arguments>
void run(const Arguments& call, ParallelFor parallel_for) {
  const auto& walk = call.walk;
  const auto visit_edge = [num_edges = walk.num_edges](Kernel& kernel, int64_t position) {
    if (position + kPrefetchDistance < num_edges) kernel.prefetch(position + kPrefetchDistance);
    kernel.edge(position);
  };
  const auto visit = [&](Kernel& kernel, int64_t index, int64_t task) {
    if constexpr (Kernel::kOver == Over::kRows) {
      finish_row(kernel, index);
    } else if constexpr (Kernel::kOver == Over::kEdges) {
      visit_edge(kernel, index);
    } else if (const Item item = walk.items[index]; item.row != kNone) {
      start_row(kernel, item.row);
      for (int64_t position = item.begin; position < item.end; ++position)
        visit_edge(kernel, position);
      item.slot == kNone ? finish_row(kernel, item.row) : kernel.save(item.slot);
      kernel.close(task);  // one sum over all of a task's edges would lose digits
    }
  };
  for_each<Kernel>(call, walk.count, 0, walk.num_tasks, parallel_for, visit);
  if constexpr (Kernel::kOver == Over::kGroups) {
    const auto merge = [&](Kernel& kernel, int64_t index, int64_t) {
      const Item item = walk.items[index];
      const Slots slots = walk.slots_to_merge(item);
      if (slots.count == 0) return;
      start_row(kernel, item.row);
      for (int32_t chunk = 0; chunk < slots.count; ++chunk) kernel.merge(slots.first + chunk);
      finish_row(kernel, item.row);
    };
    for_each<Kernel>(call, walk.num_slots, walk.num_tasks, walk.num_hub_tasks, parallel_for, merge);
  }
}

}  // namespace edgefuse
