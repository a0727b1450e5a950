// SpMM over CSR rows with sum, min or max, its gradient, and the launches of the whole family.
#include <utility>

#include "common/scores.h"
#include "cuda/columns.cuh"
#include "cuda/edge_dot.cuh"
#include "cuda/extreme.cuh"
#include "cuda/factors.cuh"
#include "cuda/pad.h"
#include "cuda/reduction.cuh"
#include "cuda/scatter.cuh"
#include "cuda/tile_sum.cuh"
#include "cuda/walk.cuh"

namespace edgefuse {
namespace {

// The members of `Messages` that a kernel is compiled for. Fewer leave registers for more loads.
enum class Form {
  kBare,
  kOneFactor,  // sums of one head, with either weights or source scales
  kScaled,     // weights and source scales, of heads at least a quad wide
  kGeneral,    // also attr and relu
};

// Half-precision sums take batches of eight edges, and are specialised for these cases.
enum class Fit {
  kAny,
  kShortRows,
  kWideGroups,  // with a lane for each edge of a batch
};

template <Reduce kReduce, Form kForm, Fit kFit>
constexpr Tuning kForward = [] {
  if (kForm == Form::kGeneral) return kGeneralTuning;
  if (kReduce != Reduce::kSum) return kExtremeTuning;
  if (kFit == Fit::kShortRows) return kShortSumTuning;
  return kFit == Fit::kWideGroups ? kSumTuning.for_wide_groups() : kSumTuning;
}();

template <Reduce kReduce, Form kForm, Fit kFit>
__global__ EF_TUNED((kForward<kReduce, kForm, kFit>)) void aggregate(Aggregate call, Layout layout,
                                                                     MergeSpace space) {
  constexpr Tuning kTuning = kForward<kReduce, kForm, kFit>;
  constexpr int kBatch = kTuning.batch;
  constexpr bool kGeneral = kForm == Form::kGeneral, kSum = kReduce == Reduce::kSum;
  const Messages& messages = call.messages;
  using RowWalk = EF_WALK(kTuning);
  using Batch = typename RowWalk::Batch;
  RowWalk walk(call.by_dst, layout, kGeneral || !kSum || (kForm != Form::kBare && messages.weight));
  const Lane& lane = walk.lane;
  const Columns cols(call.shape, layout, lane, lane.strip);

  // EVOLVE-BLOCK-START reduce-rows for sum, extreme
  while (walk.next_item()) {
    const float scale = node_scale(messages.dst_scale, lane.item.row, lane.has_row());
    Reduction<kReduce> state(kSum ? kNone : walk.first_edge());
    [[maybe_unused]] Row x[kBatch], attr[kBatch];
    std::conditional_t<kForm == Form::kOneFactor, OneFactor<Batch>, Factors<kBatch, !kGeneral>>
        factors;
    float nan_probe = 0.0f;  // becomes NaN if any value is; a false alarm only costs time
    const auto load = [&](const Batch& batch) {
      EF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        x[i] = cols.load(messages.x, batch.neighbour[i], batch.has(i));
        if (kGeneral)
          attr[i] = cols.load(messages.attr, batch.edge(i), batch.has(i) && messages.attr);
      }
      if constexpr (kForm != Form::kBare) {
        factors.load(batch, messages, messages.src_scale, call.shape, lane);
      }
    };
    walk.for_each_batch(load, [&](const Batch& batch) {
      EF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const float factor = kForm == Form::kBare ? 1.0f : factors[i];
        const int edge = kSum ? kNone : batch.edge(i);
        if constexpr (!kSum && !kGeneral) {
          EF_UNROLL
          for (int c = 0; c < kLaneValues; ++c) {
            state.add_non_nan(c, x[i][c] * factor, edge);
            if (c % 2) nan_probe = fmaf(x[i][c - 1] * factor, x[i][c] * factor, nan_probe);
          }
        } else if (kSum || batch.has(i)) {  // absent edges load zeros, which a sum may add
          EF_UNROLL
          for (int c = 0; c < kLaneValues; ++c) {
            float value = x[i][c];
            if constexpr (kGeneral) {
              value += attr[i][c];
              if (messages.relu) value = relu(value);
            }
            state.add(c, value * factor, edge);
          }
        }
      }
    });
    if constexpr (!kSum && !kGeneral) {
      if (__builtin_expect(nan_probe != nan_probe, false)) {
        state = reduce_with_nan<kReduce>(call, lane, cols);
      }
    }
    if (merge_chunks(state, call.by_dst, lane, layout, space)) {
      write_row(call, lane, cols, state, scale);
    }
  }
  // EVOLVE-BLOCK-END
}

template <Form kForm>
constexpr Tuning kBackward = kForm == Form::kGeneral ? kGeneralTuning : kArgmaxTuning;

// SpMM over the transpose. The forms other than kGeneral are for min and max.
template <Form kForm>
__global__ EF_TUNED(kBackward<kForm>) void aggregate_backward(AggregateBackward call, Layout layout,
                                                              MergeSpace space) {
  constexpr int kBatch = kBackward<kForm>.batch;
  constexpr bool kGeneral = kForm == Form::kGeneral, kScaled = kForm != Form::kBare;
  const Messages& messages = call.messages;
  EF_WALK(kBackward<kForm>) walk(call.by_src, layout, true);
  const Lane& lane = walk.lane;
  const Columns cols(call.shape, layout, lane, lane.strip);
  const bool has_relu = kGeneral && messages.relu, has_argmax = !kGeneral || call.argmax;

  // EVOLVE-BLOCK-START argmax-gradient for extreme
  while (walk.next_item()) {
    const int row = lane.item.row;
    const Row x = cols.load(messages.x, row, has_relu && lane.has_row());
    const float src_scale = node_scale(messages.src_scale, row, kScaled && lane.has_row());
    Floats sum{};
    Row grad[kBatch], attr[kBatch] = {};
    Argmax argmax[kBatch];
    Factors<kBatch, !kGeneral> factors;
    const auto load = [&](const EdgeBatch<kBatch>& batch) {
      EF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        grad[i] = cols.load(call.grad_out, batch.neighbour[i], batch.has(i));
        argmax[i] = cols.load(call.argmax, batch.neighbour[i], batch.has(i) && has_argmax);
        if (has_relu)
          attr[i] = cols.load(messages.attr, batch.edge(i), batch.has(i) && messages.attr);
      }
      if (kScaled) factors.load(batch, messages, messages.dst_scale, call.shape, lane);
    };
    walk.for_each_batch(load, [&](const EdgeBatch<kBatch>& batch) {
      EF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const float factor = kScaled ? factors[i] * src_scale : 1.0f;
        const int edge = batch.edge(i);
        Floats term;
        EF_UNROLL
        for (int c = 0; c < kLaneValues; ++c) {
          const bool not_argmax = has_argmax && argmax[i][c] != edge;
          const bool relu_is_off = has_relu && x[c] + attr[i][c] <= 0.0f;
          term[c] = not_argmax || relu_is_off ? 0.0f : factor * grad[i][c];
          if (!not_argmax && !relu_is_off) sum[c] += factor * grad[i][c];
        }
        if (kGeneral && call.grad_attr && batch.has(i)) cols.store(call.grad_attr, edge, term);
      }
    });
    if (merge_chunks(sum, call.by_src, lane, layout, space)) cols.store(call.grad_x, row, sum);
  }
  // EVOLVE-BLOCK-END
}

bool is_scaled(const Messages& messages) { return messages.weight || messages.src_scale; }
bool is_general(const Messages& messages) { return messages.attr || messages.relu; }

template <Reduce kReduce, Form kForm, Fit kFit = Fit::kAny>
void launch_reduction(const Aggregate& call, const Layout& layout, const Runtime& runtime) {
  constexpr Tuning kTuning = kForward<kReduce, kForm, kFit>;
  launch_walk<Reduction<kReduce>>(aggregate<kReduce, kForm, kFit>,
                                  walk_geometry(call.by_dst, layout, kTuning), call, call.by_dst,
                                  layout, runtime);
}

template <Reduce kReduce>
void launch_plain_extreme(const Aggregate& call, const Layout& layout, const Runtime& runtime) {
  const bool is_wide = 1 << layout.group_shift >= kPlainExtremeTuning.batch;
  launch_walk<Reduction<kReduce>>(
      is_wide ? plain_extreme<kReduce, kHalf> : plain_extreme<kReduce, false>,
      walk_geometry(call.by_dst, layout, kPlainExtremeTuning), call, call.by_dst, layout, runtime);
}

template <Reduce kReduce, Form kForm>
void launch_specialised(const Aggregate& call, const Layout& layout, const Runtime& runtime) {
  if constexpr (kReduce != Reduce::kSum && kForm == Form::kBare) {
    // On short rows, to look the edges' ids up at the end costs more than it saves.
    const Rows& rows = call.by_dst;
    if (!has_short_rows(rows) && rows.chunk <= PackedExtremes<kReduce>::kMostEdges) {
      return launch_plain_extreme<kReduce>(call, layout, runtime);
    }
  }
  if constexpr (kHalf && kReduce == Reduce::kSum) {
    if (has_short_rows(call.by_dst)) {
      return launch_reduction<kReduce, kForm, Fit::kShortRows>(call, layout, runtime);
    }
    // `Factors` are shared within a quad, because heads may be no wider.
    constexpr Fit kWide = kForm == Form::kScaled ? Fit::kAny : Fit::kWideGroups;
    if (1 << layout.group_shift >= kSumTuning.batch) {
      return launch_reduction<kReduce, kForm, kWide>(call, layout, runtime);
    }
  }
  launch_reduction<kReduce, kForm>(call, layout, runtime);
}

template <Reduce kReduce>
void run_reduction(const Aggregate& call, const Runtime& runtime) {
  const Messages& messages = call.messages;
  const Layout layout = feature_layout(call.shape, call.by_dst.launch.strip_bytes, false);
  const bool scaled = is_scaled(messages);
  const bool has_one_factor = call.shape.heads == 1 && !(messages.weight && messages.src_scale);
  if (is_general(messages) || (scaled && layout.has_narrow_heads())) {
    launch_reduction<kReduce, Form::kGeneral>(call, layout, runtime);
  } else if (!scaled) {
    launch_specialised<kReduce, Form::kBare>(call, layout, runtime);
  } else if (kReduce == Reduce::kSum && has_one_factor) {
    launch_specialised<Reduce::kSum, Form::kOneFactor>(call, layout, runtime);
  } else {
    launch_specialised<kReduce, Form::kScaled>(call, layout, runtime);
  }
}

void sum_on_tiles(const Aggregate& call, const Runtime& runtime) {
  const Windows& windows = call.windows;
  const int strips = ceil_div(call.shape.width, kWarpFeatures);
  const int64_t split = int64_t{windows.num_slots} * strips;
  const auto partials = split ? runtime.allocate(split * sizeof(WarpMemory::sums)) : nullptr;
  const auto arrivals = split ? arrival_counters(split * kTileWarps, runtime) : nullptr;
  const int64_t warps = int64_t{windows.num_pieces} * strips << windows.team_shift;
  launch_pdl(
      call.messages.src_scale ? tile_sum<true> : tile_sum<false>,
      {dim3(ceil_div<int64_t>(warps, kTileWarps)), dim3(kBlockThreads)}, runtime, call, strips,
      MergeSpace{static_cast<uint4*>(partials.get()), static_cast<unsigned*>(arrivals.get())});
}

}  // namespace

void run(const ScatterToArgmax& call, const Runtime& runtime) {
  const int block_sources = allow_all_shared_memory<sum_in_shared>(runtime) / sizeof(FixedPointSum);
  const bool in_shared =
      std::max(call.num_src, call.num_dst) <= int64_t{call.most_shared_blocks} * block_sources;
  const int64_t update_bytes = call.num_dst * sizeof(Update);
  const int64_t sum_bytes = call.num_src * (in_shared ? sizeof(float) : sizeof(FixedPointSum));
  // Wide strips look up a row's edges fewer times, but need more memory.
  constexpr int64_t kStripBytes = 256 << 20, kMostTiles = 1024;
  const int tiles =
      std::clamp<int64_t>(kStripBytes / (kTileColumns * (update_bytes + sum_bytes)), 1, kMostTiles);
  const int most_columns = std::min(tiles * kTileColumns, call.width);
  const auto updates = runtime.allocate(most_columns * update_bytes);
  const auto sums = runtime.allocate(most_columns * sum_bytes);
  if (!in_shared) check(cudaMemsetAsync(sums.get(), 0, most_columns * sum_bytes, enter(runtime)));

  for (int first = 0; first < call.width; first += most_columns) {
    const Strip strip{first, std::min(call.width - first, most_columns),
                      static_cast<Update*>(updates.get()), sums.get()};
    const auto launch = [&](auto kernel, dim3 grid) {
      launch_pdl(kernel, {grid, dim3(kScatterThreads)}, runtime, call, strip);
    };
    const auto tiles_of = [&](int64_t rows) {
      return dim3(ceil_div<int64_t>(rows, kTileRows) * ceil_div(strip.columns, kTileColumns));
    };
    launch(list_updates, tiles_of(call.num_dst));
    if (in_shared) {
      const int blocks = ceil_div<int64_t>(call.num_src, block_sources);
      const int sources = ceil_div<int64_t>(call.num_src, blocks);
      const size_t bytes = sources * sizeof(FixedPointSum);
      launch_pdl(sum_in_shared, {dim3(blocks, strip.columns), dim3(kLargestBlock), bytes}, runtime,
                 call, strip, sources);
    } else {
      const dim3 grid(ceil_div<int64_t>(call.num_dst, kScatterThreads * kThreadUpdates),
                      strip.columns);
      launch(sum_in_l2<false>, grid);
      launch(sum_in_l2<true>, grid);
    }
    // Not early: an SM gives its shared memory back to L1 only when it is idle, so the kernels that
    // follow would run with next to no cache.
    const auto write = in_shared ? write_rows<true> : write_rows<false>;
    write<<<tiles_of(call.num_src), kScatterThreads, 0, enter(runtime)>>>(call, strip);
    check(cudaGetLastError());
  }
}

void run(const Aggregate& call, const Runtime& runtime) {
  const bool on_tiles = call.windows.pieces && !call.messages.weight && !is_general(call.messages);
  if (call.reduce == Reduce::kSum)
    (on_tiles ? sum_on_tiles : run_reduction<Reduce::kSum>)(call, runtime);
  if (call.reduce == Reduce::kMax) run_reduction<Reduce::kMax>(call, runtime);
  if (call.reduce == Reduce::kMin) run_reduction<Reduce::kMin>(call, runtime);
}

void run(const AggregateBackward& call, const Runtime& runtime) {
  const Messages& messages = call.messages;
  const Layout layout = feature_layout(call.shape, call.by_src.launch.strip_bytes, false);
  const bool scaled = is_scaled(messages) || messages.dst_scale;
  const bool general = is_general(messages) || call.grad_attr || !call.argmax ||
                       (scaled && layout.has_narrow_heads());
  const auto kernel = general  ? aggregate_backward<Form::kGeneral>
                      : scaled ? aggregate_backward<Form::kScaled>
                               : aggregate_backward<Form::kBare>;
  const Tuning tuning = general ? kBackward<Form::kGeneral> : kBackward<Form::kBare>;
  launch_walk<Floats>(kernel, walk_geometry(call.by_src, layout, tuning), call, call.by_src, layout,
                      runtime);
}

void run(const EdgeDot& call, const Runtime& runtime) {
  if (call.by_dst.num_edges == 0) return;
  Layout layout = feature_layout(call.shape, call.by_dst.launch.strip_bytes, true);
  const int strips_per_head = std::exchange(layout.strips_per_head, 1);
  const bool general = is_general(call.messages) || call.argmax || layout.has_narrow_heads();
  const Geometry geometry =
      walk_geometry(call.by_dst, layout, general ? kDotTuning<true> : kDotTuning<false>);
  launch_pdl(general ? edge_dot<true> : edge_dot<false>, geometry, runtime, call, layout,
             strips_per_head);
}

}  // namespace edgefuse
