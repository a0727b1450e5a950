// SpMM over CSR rows with sum, min or max, its gradient, and the launches of the whole family.
#include <utility>

#include "common/scores.h"
#include "cuda/columns.cuh"
#include "cuda/edge_dot.cuh"
#include "cuda/factors.cuh"
#include "cuda/pad.h"
#include "cuda/reduction.cuh"
#include "cuda/scatter.cuh"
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

template <Reduce kReduce>
__device__ void write_row(const Aggregate& call, const Lane& lane, const Columns& cols,
                          const Reduction<kReduce>& state, float scale) {
  Floats out;
  if constexpr (kReduce == Reduce::kSum) {
    EF_UNROLL
    for (int c = 0; c < kLaneValues; ++c) out[c] = state.sum[c] * scale;
    if (call.own_offset) {
      const Row own = cols.load(call.messages.x, lane.item.row, true);
      const float factor = 1.0f + __ldg(call.own_offset);
      EF_UNROLL
      for (int c = 0; c < kLaneValues; ++c) out[c] += factor * own[c];
    }
  } else {
    EF_UNROLL
    for (int c = 0; c < kLaneValues; ++c) out[c] = lane.length() > 0 ? state.best[c] * scale : 0.0f;
    cols.store(call.argmax, lane.item.row, state.argmax);
  }
  cols.store(call.out, lane.item.row, out);
}

// The fallback for the few items that hold a NaN: min or max, an edge at a time.
template <Reduce kReduce>
__device__ Reduction<kReduce> reduce_with_nan(const Aggregate& call, const Lane& lane,
                                              const Columns& cols) {
  const Rows& rows = call.by_dst;
  Reduction<kReduce> state(rows.edges[lane.item.begin]);
#pragma unroll 1
  for (int position = lane.item.begin; position < lane.item.end; ++position) {
    const int src = rows.neighbours[position], edge = rows.edges[position];
    const Row x = cols.load(call.messages.x, src, true);
    const float factor = edge_weight(call.messages, call.shape, lane, edge, true) *
                         node_scale(call.messages.src_scale, src);
    EF_UNROLL
    for (int c = 0; c < kLaneValues; ++c) state.add(c, x[c] * factor, edge);
  }
  return state;
}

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
  Tuning tuning = kFit == Fit::kShortRows ? kShortSumTuning : kSumTuning;
  if (kFit == Fit::kWideGroups) tuning.holders = tuning.batch;
  return tuning;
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
        }
        sum.merge(term);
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

template <Reduce kReduce, Form kForm>
void launch_specialised(const Aggregate& call, const Layout& layout, const Runtime& runtime) {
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

void scatter_into_rows(const ScatterToArgmax& call, const Runtime& runtime) {
  const int strip = std::bit_ceil<unsigned>(std::min(call.width, call.strip_columns));
  const int64_t threads = ceil_div<int64_t>(call.num_dst, kThreadUpdates) * strip;
  const dim3 grid(ceil_div<int64_t>(threads, kScatterThreads), ceil_div(call.width, strip));
  launch_pdl(add_to_rows, {grid, dim3(kScatterThreads)}, runtime, call,
             std::countr_zero<unsigned>(strip));
}

void scatter_by_columns(const ScatterToArgmax& call, const Runtime& runtime) {
  const int most_columns = std::min(call.width, kStripColumns);
  const int64_t sum_bytes = most_columns * call.num_src * sizeof(float);
  const auto updates = runtime.allocate(most_columns * call.num_dst * sizeof(Update));
  const auto sums = runtime.allocate(sum_bytes);
  check(cudaMemsetAsync(sums.get(), 0, sum_bytes, enter(runtime)));
  for (int first = 0; first < call.width; first += kStripColumns) {
    const Strip strip{first, std::min(call.width - first, kStripColumns),
                      static_cast<Update*>(updates.get()), static_cast<float*>(sums.get())};
    const auto launch = [&](auto kernel, int64_t rows, int64_t block_rows, int columns) {
      const dim3 grid(ceil_div(rows, block_rows), columns);
      launch_pdl(kernel, {grid, dim3(kScatterThreads)}, runtime, call, strip);
    };
    launch(list_updates, call.num_dst, kTileRows, 1);
    launch(add_to_columns, call.num_dst, kScatterThreads * kThreadUpdates, strip.columns);
    launch(write_rows, call.num_src, kTileRows, 1);
  }
}

}  // namespace

void run(const ScatterToArgmax& call, const Runtime& runtime) {
  (call.sums ? scatter_into_rows : scatter_by_columns)(call, runtime);
}

void run(const Aggregate& call, const Runtime& runtime) {
  if (call.reduce == Reduce::kSum) run_reduction<Reduce::kSum>(call, runtime);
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
