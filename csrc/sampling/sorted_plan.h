// The plan of common/rows.h for a batch's layer, whose edges are in CSR order as they are drawn.
#pragma once

#include "sampling/loops.h"

namespace edgefuse::sampling {

struct CopySortedEdges : PlanSorted {
  EF_STEP int64_t count() const { return rows.num_edges; }
  EF_STEP void operator()(int64_t edge) const {
    const int64_t source = sources[edge], row = destinations[edge];
    const int64_t lowest_row = edge ? destinations[edge - 1] : 0;
    if (source < 0 || source >= num_src || row < lowest_row || row >= rows.num_rows) state[0] = 1;
    ids[edge] = rows.neighbours[edge] = source;
    ids[rows.num_edges + edge] = row;
    rows.edges[edge] = edge;
  }
};

// Writes the offsets and scales, and sums `chunks << 32 | hubs`. The last row is past the end.
struct DescribeRows : PlanSorted {
  EF_STEP int64_t count() const { return rows.num_rows + int64_t{1}; }
  EF_STEP int64_t operator()(int64_t row) const {
    if (state[0]) return 0;
    const int32_t begin = rows.offsets[row] =
        first_where(rows.num_edges, [&](int64_t edge) { return destinations[edge] >= row; });
    if (row == rows.num_rows) return 0;
    // Most rows are short, so their end is looked for nearby first.
    const int64_t left = rows.num_edges - begin;
    const bool is_hub = left > rows.chunk && destinations[begin + rows.chunk] == row;
    const int32_t degree = first_where(is_hub || left < rows.chunk ? left : rows.chunk,
                                       [&](int64_t i) { return destinations[begin + i] > row; });
    scales.set(row, degree);
    return is_hub ? int64_t{Split(degree, rows.chunk).count} << 32 | 1 : 0;
  }
  EF_STEP void finish(int64_t) const {}
};

// The chunks of hubs come first, then the other rows, and then the unused items.
struct PlaceItems : PlanSorted {
  Prefix<int64_t> hubs;

  EF_STEP int64_t count() const { return state[0] ? 0 : rows.num_items; }
  EF_STEP void operator()(int64_t index) const {
    const int64_t all = hubs.before(rows.num_rows), num_chunks = all >> 32;
    if (index >= num_chunks + rows.num_rows - static_cast<int32_t>(all)) {
      rows.items[index] = Item::unused();
    }
    if (index >= rows.num_rows) return;
    const int32_t row = index, begin = rows.offsets[row], end = rows.offsets[row + 1];
    const int64_t before = hubs.before(row);
    if (end - begin <= rows.chunk) {
      rows.items[num_chunks + row - static_cast<int32_t>(before)] = {row, begin, end, kNone};
      return;
    }
    const Split split(end - begin, rows.chunk);
    const int32_t first = before >> 32;
    for (int32_t i = 0; i < split.count; ++i) {
      rows.items[first + i] = split.item(row, begin, end, first, i);
    }
  }
};

void run(const PlanSorted& call, const Runtime& runtime) {
  Scratch scratch(runtime);
  const int64_t num_offsets = call.rows.num_rows + int64_t{1};
  const auto hubs = Prefix<int64_t>::in(scratch.empty<int64_t>(Prefix<int64_t>::size(num_offsets)),
                                        num_offsets, call.state + 1);
  for_each(CopySortedEdges{call}, call.rows.num_edges, runtime);
  scan(DescribeRows{call}, hubs, num_offsets, runtime);
  for_each(PlaceItems{call, hubs}, call.rows.num_items, runtime);
}

}  // namespace edgefuse::sampling
