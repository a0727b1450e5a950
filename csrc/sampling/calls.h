// The calls of the sampling unit. binding.cpp fills these structs, and cpu.cpp and cuda.cu both
// define their `run` from the headers of this folder.
#pragma once

#include "common/calls.h"

namespace edgefuse::sampling {

constexpr int64_t kAll = -1;  // as a fan-out

struct alignas(8) Entry {
  int32_t source;
  int32_t edge;
};

// The edges of one type, as CSR by destination. A position in it is a slot.
struct Relation {
  int32_t src_type;
  int32_t dst_type;
  const int32_t* offsets;
  const Entry* entries;
  // Optional: when each slot comes into being, ascending within a row.
  const int64_t* times;
  // Optional: the sum of the integer weights before each slot and after the last, modulo 2^64.
  const uint64_t* masses;
  // The slots that this batch must not draw, ascending, each as `group << 32 | slot`.
  const int64_t* excluded;
  int64_t num_excluded;
};

struct NodeType {
  int64_t num_nodes;
  int64_t first_seed;
  int64_t num_seeds;
};

// Draws one batch. Its results are int32 matrices with a column for each node or edge, and spare
// columns after those:
//   result t, for node type t:                ids, and if `disjoint` the groups (their seeds);
//   result types.size() + r, for relation r:  sources, destinations and edge ids.
// Both are listed hop by hop, and edges by destination. Their ends are columns of the nodes.
struct DrawBatch {
  std::vector<NodeType> types;
  std::vector<Relation> relations;
  std::vector<int64_t> fan_outs;  // [hop][relation]
  int64_t num_hops;
  const int64_t* seeds;
  const int64_t* seed_times;  // optional
  uint64_t key;
  bool replace;
  bool latest;  // only the last `fan_out` candidates of a node count
  bool disjoint;
  // One more hop replaces the edges by all the candidates of all the nodes. Those from outside the
  // batch get the source kNone.
  bool induced;
  // The most columns of each result. With them nothing is read back. Without, each hop reads its
  // size, and the results grow.
  std::vector<int64_t> bounds;
  // Allocates a result. The one that it replaces lives until the call returns.
  std::function<int32_t*(int64_t index, int64_t rows, int64_t columns)> allocate_result;
  // [hop][relation] -> the relation's edges so far, and the nodes of its source type; or zeros if
  // it drew nothing. After those come `types.size() + kSpareCounts` for the kernels' own use.
  int64_t* counts;

  static constexpr int64_t kSpareCounts = 2;
  int64_t num_logged() const { return 2 * (num_hops + induced) * relations.size(); }
  int64_t num_counts() const { return num_logged() + types.size() + kSpareCounts; }
};

// Checks and copies edges that should be listed by destination, and plans them with no sort.
struct PlanSorted {
  const int64_t* sources;
  const int64_t* destinations;
  int64_t num_src;
  int32_t* ids;  // [2, num_edges]
  Rows rows;
  DegreeScales scales;
  // Two zeros. The first becomes 1 if an id is out of range or order, which voids the results.
  uint32_t* state;
};

// out[i] = rows[ids[i]], where `rows` may be pinned host memory.
struct GatherRows {
  const char* rows;
  int64_t row_bytes;
  int64_t pitch;  // in bytes
  // Optional: copies of some rows, and for every row its place among those, or kNone.
  const char* cached;
  const int32_t* places;
  const int64_t* ids;
  int64_t count;
  char* out;
  bool crosses_bus;  // `rows` is in host memory
};

// Page-locks host memory where it lies, or with `bytes` at 0 releases it.
struct LockPages {
  void* start;
  int64_t bytes;
  bool* is_done;
};

void run(const DrawBatch& call, const Runtime& runtime);
void run(const PlanSorted& call, const Runtime& runtime);
void run(const GatherRows& call, const Runtime& runtime);
void run(const LockPages& call, const Runtime& runtime);

}  // namespace edgefuse::sampling
