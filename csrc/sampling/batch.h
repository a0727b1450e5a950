// The host's side of drawing a batch: its memory, and the order of its hops.
#pragma once

#include <stdexcept>
#include <string>

#include "sampling/hop.h"

namespace edgefuse::sampling {

struct CopyColumns {
  const int32_t* from;
  int32_t* to;
  int64_t rows, from_pitch, to_pitch;
  const int64_t* size;

  EF_STEP int64_t count() const { return *size; }
  EF_STEP void operator()(int64_t column) const {
    for (int64_t row = 0; row < rows; ++row) {
      to[row * to_pitch + column] = from[row * from_pitch + column];
    }
  }
};

// Temporary memory that the hops share, since an allocation takes as long as a launch.
template <class T>
class Workspace {
 public:
  T* get(int64_t count, const Runtime& runtime) {
    if (count > count_) memory_ = runtime.allocate(count * sizeof(T)), count_ = count;
    return static_cast<T*>(memory_.get());
  }

 private:
  std::shared_ptr<void> memory_;
  int64_t count_ = 0;
};

class BatchDrawer {
 public:
  BatchDrawer(const DrawBatch& call, const Runtime& runtime)
      : call_(call),
        runtime_(runtime),
        num_types_(call.types.size()),
        zero_(call.counts + call.num_counts() - 1),
        arrivals_(reinterpret_cast<uint32_t*>(call.counts + call.num_counts() - 2)),
        results_(num_types_ + call.relations.size(), Result{.size = zero_}),
        tables_(num_types_) {}

  void draw() {
    set_to_zero(call_.counts, call_.num_counts() * sizeof(int64_t), runtime_);
    for (size_t index = 0; index < results_.size(); ++index) {
      const int64_t seeds = index < num_types_ ? call_.types[index].num_seeds : 0;
      reserve(index, is_bounded() ? call_.bounds[index] : seeds);
    }
    for (size_t type = 0; type < num_types_; ++type) place_seeds(type);

    std::vector<Frontier> frontiers(num_types_, {zero_, zero_});
    for (int64_t hop = 0; hop < call_.num_hops + call_.induced; ++hop) {
      for (size_t type = 0; type < num_types_; ++type) {
        frontiers[type] = {hop < call_.num_hops ? frontiers[type].end : zero_, results_[type].size};
      }
      for (size_t index = 0; index < call_.relations.size(); ++index) {
        follow(hop, index, frontiers[call_.relations[index].dst_type]);
      }
    }
  }

 private:
  static constexpr int64_t kMostColumns = INT32_MAX;

  struct Result {
    int32_t* data = nullptr;
    int64_t capacity = -1;
    const int64_t* size;  // on the device
  };

  struct Table {
    std::shared_ptr<void> cells;
    int64_t capacity = 0;  // in nodes
  };

  struct Frontier {
    const int64_t *begin, *end;
  };

  bool is_bounded() const { return !call_.bounds.empty(); }

  Nodes nodes_of(size_t type) const {
    const Result& result = results_[type];
    return {result.data, call_.disjoint ? result.data + result.capacity : nullptr,
            static_cast<Word*>(tables_[type].cells.get()),
            static_cast<Word>(2 * tables_[type].capacity + 1)};
  }

  void reserve(size_t index, int64_t columns) {
    Result& result = results_[index];
    if (columns <= result.capacity) return;
    if (columns > kMostColumns) {
      throw std::invalid_argument("a batch would have " + std::to_string(columns) +
                                  " nodes or edges of one type, over the limit of " +
                                  std::to_string(kMostColumns) +
                                  "; lower batch_size or num_neighbors");
    }
    columns = std::clamp(2 * result.capacity, columns, kMostColumns);
    const int64_t rows = index < num_types_ ? 1 + call_.disjoint : 3;
    int32_t* const data = call_.allocate_result(index, rows, columns);
    if (result.size != zero_) {
      for_each(CopyColumns{result.data, data, rows, result.capacity, columns, result.size},
               result.capacity, runtime_);
    }
    result.data = data, result.capacity = columns;
  }

  // Makes the table as large as the nodes' result.
  void fit_table(size_t type) {
    const Result& nodes = results_[type];
    Table& table = tables_[type];
    if (table.cells && table.capacity == nodes.capacity) return;
    table.capacity = nodes.capacity;
    const int64_t bytes = nodes_of(type).num_cells * sizeof(Word);
    table.cells = runtime_.allocate(bytes);
    set_to_zero(table.cells.get(), bytes, runtime_);
    if (nodes.size != zero_) {
      for_each(EnterNodes{nodes_of(type), nodes.size}, nodes.capacity, runtime_);
    }
  }

  void place_seeds(size_t index) {
    const NodeType& type = call_.types[index];
    if (type.num_seeds == 0) return;
    int64_t* const size = call_.counts + call_.num_logged() + index;
    for_each(PlaceSeeds{nodes_of(index), type, call_.seeds, size}, type.num_seeds, runtime_);
    results_[index].size = size;
  }

  // Reads the hop's number of edges, and makes room for them and their sources.
  int64_t grow(const Hop& hop, size_t relation, bool adds_nodes) {
    const int64_t total = read_back(hop.edges_after, runtime_);
    const int64_t drawn = total - read_back(hop.edges_before, runtime_);
    reserve(num_types_ + relation, total);
    if (adds_nodes) {
      const NodeType& type = call_.types[hop.relation.src_type];
      const int64_t nodes = read_back(hop.nodes_before, runtime_) + drawn;
      const int64_t distinct = type.num_nodes + type.num_seeds;
      reserve(hop.relation.src_type, call_.disjoint ? nodes : std::min(nodes, distinct));
    }
    return drawn;
  }

  void follow(int64_t depth, size_t index, const Frontier& frontier) {
    const Relation& relation = call_.relations[index];
    const bool induces = depth == call_.num_hops;
    const int64_t turn = depth * call_.relations.size() + index;
    const int64_t fan_out = induces ? kAll : call_.fan_outs[turn];
    if (fan_out == 0 || frontier.begin == frontier.end) return;
    Result &edges = results_[num_types_ + index], &sources = results_[relation.src_type];
    if (induces) edges.size = zero_;

    const int64_t most_rows = results_[relation.dst_type].capacity;
    int64_t* const row_sums = by_row_.get(Prefix<int64_t>::size(most_rows), runtime_);
    Hop hop{.relation = relation,
            .fan_out = fan_out,
            .replace = call_.replace,
            .latest = call_.latest,
            .has_repeated_rows = relation.src_type == relation.dst_type && frontier.begin == zero_,
            .key = call_.key,
            .turn = static_cast<Word>(turn),
            .seed_times = call_.seed_times,
            .dst = nodes_of(relation.dst_type),
            .frontier_begin = frontier.begin,
            .frontier_end = frontier.end,
            .edges_before = edges.size,
            .nodes_before = sources.size,
            .edges_after = call_.counts + 2 * turn,
            .nodes_after = call_.counts + 2 * turn + 1,
            .row_starts = Prefix<int64_t>::in(row_sums, most_rows, arrivals_)};
    scan(CountDraws{hop}, hop.row_starts, most_rows, runtime_);

    const int64_t most_edges = is_bounded() ? edges.capacity : grow(hop, index, !induces);
    fit_table(relation.src_type);
    hop.src = nodes_of(relation.src_type), hop.dst = nodes_of(relation.dst_type);
    hop.edges = {edges.data, edges.data + edges.capacity, edges.data + 2 * edges.capacity};
    if (relation.masses && fan_out != kAll) for_each(PickByWeight{hop}, most_rows, runtime_);
    for_each_edge(DrawSlots{hop}, hop.row_starts, most_edges, runtime_);
    edges.size = hop.edges_after;
    if (induces) return for_each(ReadSlots{hop}, FindSources{hop}, most_edges, runtime_);

    hop.cells = by_edge_.get(2 * most_edges + Prefix<uint32_t>::size(most_edges), runtime_);
    hop.claims = hop.cells + most_edges;
    hop.new_nodes = Prefix<uint32_t>::in(hop.claims + most_edges, most_edges, arrivals_);
    for_each(ReadSlots{hop}, ClaimSources{hop}, most_edges, runtime_);
    scan(FindNewNodes{hop}, hop.new_nodes, most_edges, runtime_);
    const bool is_last = 2 * (turn + 1) == call_.num_logged();
    for_each(NumberSources{hop, is_last}, most_edges, runtime_);
    sources.size = hop.nodes_after;
  }

  const DrawBatch& call_;
  const Runtime& runtime_;
  const size_t num_types_;
  const int64_t* const zero_;
  uint32_t* const arrivals_;
  std::vector<Result> results_;
  std::vector<Table> tables_;
  Workspace<int64_t> by_row_;
  Workspace<uint32_t> by_edge_;
};

void run(const DrawBatch& call, const Runtime& runtime) { BatchDrawer(call, runtime).draw(); }

}  // namespace edgefuse::sampling
