// A batch's nodes of one type, and the hash table that finds a node's column among them.
//
// Each edge that reaches a node claims it, with a number above all the columns in use. The lowest
// claim stays, so new nodes are numbered in order of appearance whichever thread comes first.
#pragma once

#include "sampling/loops.h"

namespace edgefuse::sampling {

struct Nodes {
  int32_t* ids;
  int32_t* groups;  // null unless each seed has a subgraph, with its own copies of nodes
  // Linear probing, at most half full. A cell is 0, or `(id + 1) << 32 | claim`.
  Word* table;
  Word num_cells;

  EF_STEP int32_t group(int64_t column) const { return groups ? groups[column] : 0; }

  EF_STEP static Word cell_of(int32_t id, uint32_t claim) { return (Word{1} + id) << 32 | claim; }

  EF_STEP uint32_t home(int32_t id, int32_t group) const {
    return (hash64(cell_of(id, group)) >> 32) * num_cells >> 32;
  }

  // Returns the node's cell. `group_of` gives the group of any claim.
  template <class GroupOf>
  EF_STEP uint32_t claim(int32_t id, int32_t group, uint32_t claim, GroupOf group_of) const {
    const Word own = cell_of(id, claim);
    for (uint32_t cell = home(id, group);; cell = next(cell)) {
      Word held = load_shared(table + cell);
      if (!held && !(held = compare_and_swap(table + cell, 0, own))) return cell;
      if (held >> 32 != own >> 32 || (groups && group_of(claim_in(held)) != group)) continue;
      if (own < held) atomic_min(table + cell, own);
      return cell;
    }
  }

  // The node's column, or kNone. No claims may be open.
  EF_STEP int32_t find(int32_t id, int32_t own_group) const {
    for (uint32_t cell = home(id, own_group); table[cell]; cell = next(cell)) {
      const uint32_t column = claim_in(table[cell]);
      if (table[cell] == cell_of(id, column) && group(column) == own_group) return column;
    }
    return kNone;
  }

  EF_STEP static uint32_t claim_in(Word cell) { return static_cast<uint32_t>(cell); }
  EF_STEP uint32_t next(uint32_t cell) const { return cell + 1 < num_cells ? cell + 1 : 0; }
};

struct PlaceSeeds {
  Nodes nodes;
  NodeType type;
  const int64_t* seeds;
  int64_t* size;

  EF_STEP int64_t count() const { return type.num_seeds; }
  EF_STEP void operator()(int64_t column) const {
    nodes.ids[column] = seeds[type.first_seed + column];
    if (nodes.groups) nodes.groups[column] = type.first_seed + column;
    if (column == 0) *size = type.num_seeds;
  }
};

// Fills an empty table. A seed that is listed twice is found at its first column.
struct EnterNodes {
  Nodes nodes;
  const int64_t* size;

  EF_STEP int64_t count() const { return *size; }
  EF_STEP const void* prefetch(int64_t column) const {
    return nodes.table + nodes.home(nodes.ids[column], nodes.group(column));
  }
  EF_STEP void operator()(int64_t column) const {
    nodes.claim(nodes.ids[column], nodes.group(column), column,
                [&](uint32_t other) { return nodes.groups[other]; });
  }
};

}  // namespace edgefuse::sampling
