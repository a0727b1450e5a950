// The result of a scan. Each device defines these loops, whose steps have a `count()` that may be
// known only on the device. The host passes a bound on it.
//
//   for_each(step, bound):              step(i)
//   for_each(a, b, bound):              a(i), and some time later b(i)
//   scan(step, prefix, bound):          sums up step(i), and then calls step.finish(total)
//   for_each_edge(step, prefix, bound): step(step.row(r), i, edge) for edge i of each row r, where
//                                       `prefix` is a scan of the lengths of step.num_rows() rows
#pragma once

#include "common/steps.h"
#include "sampling/calls.h"

namespace edgefuse::sampling {

constexpr int kScanTile = 512;

// The first index below `count` at which `is_past` holds, or `count`.
template <class Predicate>
EF_STEP int64_t first_where(int64_t count, Predicate is_past) {
  int64_t low = 0;
  while (low < count) {
    const int64_t middle = (low + count) / 2;
    if (is_past(middle)) {
      count = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// The sums stay in two levels, which saves the pass that would add them together.
template <class Sum>
struct Prefix {
  Sum* in_tile;
  Sum* tiles;
  uint32_t* arrivals;  // zero between scans

  // For `count` values, in `size(count)` sums.
  static int64_t size(int64_t count) { return count + count / kScanTile + 1; }
  static Prefix in(Sum* sums, int64_t count, uint32_t* arrivals) {
    return {sums, sums + count, arrivals};
  }

  EF_STEP Sum before(int64_t index) const {
    return tiles[static_cast<uint64_t>(index) / kScanTile] + in_tile[index];
  }

  EF_STEP int64_t row_of(int64_t edge, int64_t num_rows) const {
    return first_where(num_rows, [&](int64_t row) { return before(row) > edge; }) - 1;
  }
};

}  // namespace edgefuse::sampling
