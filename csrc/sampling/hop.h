// One hop along one relation, in six steps: count each frontier node's draws, draw their slots,
// read those, claim their sources, find the first edge to each new node, and number the sources.
#pragma once

#include "sampling/nodes.h"
#include "sampling/picks.h"

namespace edgefuse::sampling {

struct Edges {
  int32_t* sources;  // node ids, until the last step makes them columns
  int32_t* destinations;
  int32_t* ids;
};

// Rows and edges count from the hop's first. Sizes are pointers, since only the device knows them.
struct Hop {
  Relation relation;
  int64_t fan_out;
  bool replace;
  bool latest;
  bool has_repeated_rows;  // the frontier may list a node of the source type twice
  Word key, turn;          // of the batch, and of this hop and relation within it
  const int64_t* seed_times;
  Nodes src, dst;
  Edges edges;
  const int64_t *frontier_begin, *frontier_end, *edges_before, *nodes_before;
  int64_t *edges_after, *nodes_after;
  Prefix<int64_t> row_starts;
  Prefix<uint32_t> new_nodes;
  uint32_t *cells, *claims;  // of each edge's source

  struct Row {
    Candidates candidates;
    Picks picks;
    int32_t column;
    int64_t num_draws;
    bool takes_all;
  };

  EF_STEP int64_t num_rows() const { return *frontier_end - *frontier_begin; }
  EF_STEP int64_t num_edges() const { return *edges_after - *edges_before; }

  EF_STEP const void* prefetch_row(int64_t index) const {
    return relation.offsets + dst.ids[*frontier_begin + index];
  }

  EF_STEP Row row(int64_t index) const {
    const int32_t column = *frontier_begin + index, id = dst.ids[column], group = dst.group(column);
    Candidates candidates(relation, id, group, seed_times ? seed_times + group : nullptr);
    if (latest && fan_out != kAll) candidates.keep_last(fan_out);
    const int32_t size = candidates.size();
    const bool takes_all = fan_out == kAll || size == 0 || (!replace && size <= fan_out);
    // With the column in the key, the copies of a node draw independently.
    const Picks picks(hash64(hash64(hash64(key) + turn) ^ Nodes::cell_of(id, column)));
    return {candidates, picks, column, takes_all ? size : fan_out, takes_all};
  }

  EF_STEP int32_t& source(int64_t edge) const { return edges.sources[*edges_before + edge]; }
  EF_STEP int32_t& column(int64_t edge) const { return edges.destinations[*edges_before + edge]; }
  EF_STEP int32_t& id(int64_t edge) const { return edges.ids[*edges_before + edge]; }
  EF_STEP int32_t group(int64_t edge) const { return dst.groups ? dst.groups[column(edge)] : 0; }

  // A self-loop stays one in the second row of a seed that is listed twice.
  EF_STEP void set_source(int64_t edge, int32_t found) const {
    const bool is_loop = has_repeated_rows && source(edge) == dst.ids[column(edge)];
    source(edge) = is_loop ? column(edge) : found;
  }
};

struct CountDraws : Hop {
  EF_STEP int64_t count() const { return num_rows(); }
  EF_STEP const void* prefetch(int64_t index) const { return prefetch_row(index); }
  EF_STEP int64_t operator()(int64_t index) const { return row(index).num_draws; }
  EF_STEP void finish(int64_t total) const { *edges_after = *edges_before + total; }
};

// Weighted picks depend on each other, so one thread makes a node's. They wait in the edges' ids.
struct PickByWeight : Hop {
  EF_STEP int64_t count() const { return num_rows(); }
  EF_STEP void operator()(int64_t index) const {
    const Row own = row(index);
    if (own.takes_all) return;
    own.picks.by_weight(own.candidates, own.num_draws, replace, &id(row_starts.before(index)));
  }
};

// Leaves each slot in place of the id.
struct DrawSlots : Hop {
  EF_STEP int64_t count() const { return num_edges(); }
  EF_STEP void operator()(const Row& own, int32_t turn, int64_t edge) const {
    id(edge) = own.candidates.slot(pick(own, turn, edge)), column(edge) = own.column;
  }
  EF_STEP int32_t pick(const Row& own, int32_t turn, int64_t edge) const {
    if (own.takes_all) return turn;
    if (relation.masses) return id(edge);
    const int32_t size = own.candidates.size();
    return replace ? own.picks.with_replacement(turn, size)
                   : own.picks.without_replacement(turn, own.num_draws, size);
  }
};

struct ReadSlots : Hop {
  EF_STEP int64_t count() const { return num_edges(); }
  EF_STEP const void* prefetch(int64_t edge) const { return relation.entries + id(edge); }
  EF_STEP void operator()(int64_t edge) const {
    const Entry entry = relation.entries[id(edge)];
    source(edge) = entry.source, id(edge) = entry.edge;
  }
};

struct ClaimSources : Hop {
  EF_STEP int64_t count() const { return num_edges(); }
  EF_STEP const void* prefetch(int64_t edge) const {
    return src.table + src.home(source(edge), group(edge));
  }
  EF_STEP void operator()(int64_t edge) const {
    const int64_t known = *nodes_before;
    cells[edge] = src.claim(source(edge), group(edge), known + edge, [&](uint32_t claim) {
      return claim < known ? src.groups[claim] : group(claim - known);
    });
  }
};

struct FindNewNodes : Hop {
  EF_STEP int64_t count() const { return num_edges(); }
  EF_STEP const void* prefetch(int64_t edge) const { return src.table + cells[edge]; }
  EF_STEP uint32_t operator()(int64_t edge) const {
    const uint32_t claim = claims[edge] = Nodes::claim_in(src.table[cells[edge]]);
    return claim == *nodes_before + edge;
  }
  EF_STEP void finish(uint32_t total) const { *nodes_after = *nodes_before + total; }
};

struct NumberSources : Hop {
  bool is_last;  // no later step reads the table

  EF_STEP int64_t count() const { return num_edges(); }
  EF_STEP void operator()(int64_t edge) const {
    const int64_t known = *nodes_before, first_edge = claims[edge] - known;
    const int32_t found = first_edge < 0 ? claims[edge] : known + new_nodes.before(first_edge);
    if (first_edge == edge) {
      src.ids[found] = source(edge);
      if (src.groups) src.groups[found] = group(edge);
      if (!is_last) src.table[cells[edge]] = Nodes::cell_of(source(edge), found);
    }
    set_source(edge, found);
  }
};

// In place of the last three steps, for an induced subgraph, which adds no nodes.
struct FindSources : Hop {
  EF_STEP int64_t count() const { return num_edges(); }
  EF_STEP void operator()(int64_t edge) const {
    set_source(edge, src.find(source(edge), group(edge)));
  }
};

}  // namespace edgefuse::sampling
