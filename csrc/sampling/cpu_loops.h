// The CPU's side of prefix.h, on PyTorch's threads.
#pragma once

#include <utility>

#include "sampling/prefix.h"

namespace edgefuse::sampling {

constexpr int64_t kTaskSize = 8 * kScanTile;
constexpr int64_t kLongestSerial = 4 * kTaskSize;  // less is not worth a meeting of the threads
// A step that misses the cache names the address in `prefetch`, this many indices ahead.
constexpr int64_t kPrefetchDistance = 32;

inline Word load_shared(const Word* place) { return __atomic_load_n(place, __ATOMIC_RELAXED); }

// Returns what was there.
inline Word compare_and_swap(Word* place, Word expected, Word value) {
  __atomic_compare_exchange_n(place, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
}

inline void atomic_min(Word* place, Word value) {
  for (Word held = load_shared(place); value < held;) held = compare_and_swap(place, held, value);
}

inline int64_t read_back(const int64_t* count, const Runtime&) { return *count; }

template <class Body>
void for_each_span(int64_t count, const Runtime& runtime, Body body) {
  if (count <= kLongestSerial) return body(0, count);
  runtime.run_tasks(ceil_div(count, kTaskSize), [&](int64_t task) {
    body(task * kTaskSize, std::min((task + 1) * kTaskSize, count));
  });
}

template <class Step>
EF_INLINE auto visit(const Step& step, int64_t index, int64_t end) {
  if constexpr (requires { step.prefetch(index); }) {
    const int64_t ahead = index + kPrefetchDistance;
    if (ahead < end) __builtin_prefetch(step.prefetch(ahead));
  }
  return step(index);
}

template <class Step>
void for_each(const Step& shared, int64_t, const Runtime& runtime) {
  for_each_span(shared.count(), runtime, [&](int64_t begin, int64_t end) {
    const Step step = shared;  // a copy that no store can alias
    for (int64_t index = begin; index < end; ++index) visit(step, index, end);
  });
}

// Two passes, so that each can prefetch.
template <class First, class Second>
void for_each(const First& first, const Second& second, int64_t bound, const Runtime& runtime) {
  for_each(first, bound, runtime);
  for_each(second, bound, runtime);
}

template <class Step, class Sum>
void scan(const Step& shared, const Prefix<Sum>& prefix, int64_t, const Runtime& runtime) {
  const int64_t count = shared.count();
  for_each_span(count, runtime, [&](int64_t begin, int64_t end) {
    const Step step = shared;
    for (int64_t first = begin; first < end; first += kScanTile) {
      Sum sum = 0;
      for (int64_t index = first; index < std::min(first + kScanTile, end); ++index) {
        prefix.in_tile[index] = sum;
        sum += visit(step, index, end);
      }
      prefix.tiles[first / kScanTile] = sum;
    }
  });
  Sum total = 0;
  for (int64_t tile = 0; tile * kScanTile < count; ++tile) {
    total += std::exchange(prefix.tiles[tile], total);
  }
  shared.finish(total);
}

// Tasks share the edges out, not the rows, so a hub has all the threads.
template <class Step>
void for_each_edge(const Step& shared, const Prefix<int64_t>& prefix, int64_t,
                   const Runtime& runtime) {
  const int64_t num_rows = shared.num_rows();
  for_each_span(shared.count(), runtime, [&](int64_t edge, int64_t end) {
    const Step step = shared;
    for (int64_t index = prefix.row_of(edge, num_rows); edge < end; ++index) {
      const int64_t first = prefix.before(index);
      const int64_t last = index + 1 < num_rows ? std::min(prefix.before(index + 1), end) : end;
      if (const int64_t ahead = index + kPrefetchDistance; ahead < num_rows) {
        __builtin_prefetch(step.prefetch_row(ahead));
      }
      const auto row = step.row(index);
      for (; edge < last; ++edge) step(row, edge - first, edge);
    }
  });
}

}  // namespace edgefuse::sampling
