// What a generated kernel is told about the rows that it runs over, on either device.
#pragma once

#include "common/dropout.h"
#include "common/rows.h"

namespace edgefuse {

enum class Over {
  kGroups,  // the edges in CSR order, row by row
  kEdges,   // the edges in the caller's order
  kRows,    // the rows of a table
};

// compiler/codegen/launch.py fills it, as 64-bit words in this order.
template <class Real>
struct Walk {
  int64_t count;  // of items, edges or rows
  int64_t num_tasks;
  int64_t num_slots;  // only this many items, the first, may be chunks of hubs
  int64_t num_hub_tasks;
  int64_t num_edges;
  const Item* items;
  const int32_t* offsets;
  const int32_t* edges;
  int64_t chunk;
  Real* partials;  // the state of each chunk of a hub
  Real* totals;    // each task's sums over rows, to be added in a fixed order

  // The slots of a hub's chunks if this is the first of them, and otherwise none.
  EF_INLINE Slots slots_to_merge(const Item& item) const {
    if (item.slot == kNone || item.begin != offsets[item.row]) return {0, 0};
    return {item.slot, Split(offsets[item.row + 1] - item.begin, chunk).count};
  }
};

EF_INLINE int32_t degree(const int32_t* offsets, int64_t row) {
  return offsets[row + 1] - offsets[row];
}

// DropoutMask's bits, with a feature in the place of a head.
template <class Real>
EF_INLINE Real dropout_factor(uint64_t seed, uint32_t edge, uint32_t feature, double probability) {
  const uint32_t inner_key = DropoutMask::mix(static_cast<uint32_t>(seed) + feature);
  const uint32_t outer_key = seed >> 32;
  const int32_t bits = DropoutMask::mix(DropoutMask::mix(edge ^ inner_key) + outer_key) >> 8;
  const Real kept_scale = 1 / (1 - probability);
  return bits < static_cast<int32_t>(probability * 0x1p24) ? Real(0) : kept_scale;
}

}  // namespace edgefuse
