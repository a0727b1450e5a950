// Attention's backward pass. The pass by source recomputes the weights, sums the gradients of key
// and value, and stores one float for each edge and head: the gradient of its raw score. The pass
// by destination is then only a weighted sum, which never reads a value, and for GAT no row at all.
//
// The kernels are templates over the score only so that `if constexpr` drops what it does not have.
#pragma once

#include "cuda/attention_scores.cuh"
#include "cuda/column_sums.cuh"

namespace edgefuse {
namespace {

// All that an edge needs of its destination and head, in one load.
struct alignas(16) RowSummary {
  SoftmaxStats stats;
  float mean;  // of d(weight) over the row, under the weights; the softmax subtracts it
  float query_part;
};

template <Form kForm>
__global__ __launch_bounds__(kBlockThreads) void summarise_rows(AttentionBackward call,
                                                                Layout layout,
                                                                RowSummary* summaries) {
  await_previous_kernel();
  const Lane lane(layout);
  const int64_t place = (int64_t{blockIdx.x} * kBlockThreads + threadIdx.x) >> layout.group_shift;
  const int dst = place < call.by_dst.num_rows ? place : kNone;
  const Head<kForm> head(call.in, call.shape, layout, lane);
  const bool writes = dst != kNone && head.exists() && lane.leads_head();
  const SoftmaxStats stats = writes ? head.entry(call.stats, dst) : SoftmaxStats{};
  const RowSummary summary{stats, head.row_dot(call.grad_out, dst, call.out, dst),
                           head.query_part(dst)};
  if (writes) head.entry(summaries, dst) = summary;
}

__device__ RowSummary load_summary(const RowSummary* summary, bool wanted) {
  const float4 fields = wanted ? __ldg(reinterpret_cast<const float4*>(summary)) : float4{};
  return {{fields.x, fields.y}, fields.z, fields.w};
}

// d(raw) of each edge and head, on its way between the passes: [strip, edge, head of the strip].
// Edges are in the order of the pass that writes, if the other knows where to find them. Scattered
// writes of part of a sector cost several times what scattered reads do.
struct RawGradients {
  float* data;
  int64_t num_edges;
  int strip_heads;
  bool by_position;

  __device__ float* of_head(int head) const {
    return data + head / strip_heads * num_edges * strip_heads + head % strip_heads;
  }
  __device__ float* at(float* of_head, int place) const {
    return strided(of_head, place, strip_heads * sizeof(float));
  }
};

// The sum over an item's edges of d(raw) times the slope of the score's term at one end, without
// `att`. For a score that is not pairwise, that slope is 1.
template <class S, class EdgeTurns>
struct Slopes {
  Floats sums{};
  float own_total = 0.0f;  // of d(raw), over this lane's turns

  __device__ void add(int c, float d_raw, float own_end, float other_end) {
    if constexpr (S::kPairwise) S::add_slope(sums[c], d_raw, own_end, other_end);
  }
  __device__ Floats finish(const S& score) const {
    const float total = S::kPairwise && !S::kHasAtt ? 0.0f : EdgeTurns::total(own_total);
    Floats slopes;
    EF_UNROLL
    for (int c = 0; c < kLaneValues; ++c) {
      slopes[c] = total;
      if constexpr (S::kPairwise) slopes[c] = score.finish_slope(sums[c], total);
    }
    return slopes;
  }
};

template <class S>
struct SourceGradients {
  Floats value{};
  Array<float, S::kScalar || S::kKeyIsValue ? 1 : kLaneValues> key{};

  __device__ void merge(const SourceGradients& other) {
    value.merge(other.value);
    key.merge(other.key);
  }
};

template <Form kForm>
constexpr Tuning kBySource = tuning_of<kForm>(kBySourceTuning);

// A term with `att` is linear in query and key where its slope is fixed. So the gradient of `att`
// is each node's row times its sum of slopes, and costs nothing for each edge.
template <class S, Form kForm>
__global__ EF_TUNED(kBySource<kForm>) void backward_by_source(AttentionBackward call, Layout layout,
                                                              MergeSpace space,
                                                              const RowSummary* summaries,
                                                              RawGradients raw, bool per_edge,
                                                              bool drops, float* att_sums) {
  constexpr int kBatch = kBySource<kForm>.batch;
  using EdgeTurns = Turns<kBatch, kForm == Form::kUsual>;
  constexpr int kOwn = EdgeTurns::kOwn;
  const AttentionInputs& in = call.in;
  EF_WALK(kBySource<kForm>) walk(call.by_src, layout, per_edge || drops || !raw.by_position);
  const Lane& lane = walk.lane;
  const Head<kForm, S> head(in, call.shape, layout, lane);
  const Columns& cols = head.cols;
  const DropoutMask mask(in.dropout, lane.head);
  float* const raw_of_head = raw.of_head(lane.head);
  const bool writes_edges = EdgeTurns::writes(lane) && head.exists();

  const BlockSum grad_att(S::kHasAtt);
  // EVOLVE-BLOCK-START by-source for attention
  while (walk.next_item()) {
    const int src = lane.length() > 0 ? lane.item.row : kNone;
    const Source<kForm> own(in, cols, src, kNone);
    float key_part = 0.0f;
    const auto prepare = [&] {
      if (S::kScalar) key_part = head.scalar(in.key_scalar, src);
      if (kProjectsQuery) key_part = head.total(head.score_part({}, own, kNone, src, kNone));
    };

    SourceGradients<S> sums;
    Slopes<S, EdgeTurns> slopes;
    Row grad[kBatch], query[kBatch];
    Source<kForm> source[kBatch];
    RowSummary dst[kOwn];
    EdgeTerms terms[kOwn] = {};
    float grad_score[kOwn] = {};
    const auto load = [&](const EdgeBatch<kBatch>& batch) {
      const EdgeTurns turns(batch);
      EF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        query[i] = head.query_of(cols, batch.neighbour[i]);
        grad[i] = cols.load(call.grad_out, batch.neighbour[i], batch.has(i));
        source[i] = own;
        source[i].load_attr(in, cols, turns.edge_of(i));
      }
      EF_UNROLL
      for (int k = 0; k < kOwn; ++k) {
        dst[k] =
            load_summary(&head.entry(summaries, turns.neighbour[k]), turns.has(k) && head.exists());
        if (!per_edge) continue;
        terms[k] = head.edge_terms(turns.edge[k]);
        grad_score[k] = head.scalar(call.grad_scores, turns.edge[k]);
      }
    };
    walk.for_each_batch(load, prepare, [&](const EdgeBatch<kBatch>& batch) {
      const EdgeTurns turns(batch);
      // d(weight), and then the raw scores.
      constexpr int kDots = S::kPairwise ? 2 : 1;
      float parts[kBatch], dots[kDots * kOwn], weight[kOwn], d_raw[kOwn];
      EF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        parts[i] = head.weight_part(call.grad_out, grad[i], source[i], batch.neighbour[i], src,
                                    turns.edge_of(i));
      }
      EdgeTurns::hand_over(parts, dots);
      if constexpr (S::kPairwise) {
        EF_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          parts[i] =
              head.score_part(query[i], source[i], batch.neighbour[i], src, turns.edge_of(i));
        }
        EdgeTurns::hand_over(parts, dots + kOwn);
      }
      EdgeTurns::finish_sums(dots, layout);

      EF_UNROLL
      for (int k = 0; k < kOwn; ++k) {
        float raw_score = S::kPairwise ? dots[(kDots - 1) * kOwn + k] : key_part;
        const float score = head.finish(raw_score, dst[k].query_part, terms[k], turns.has(k));
        const float undropped = dst[k].stats.weight(score);
        const float kept = drops ? mask(turns.edge[k]) : 1.0f;
        const float d_score = undropped * (kept * dots[k] - dst[k].mean) + grad_score[k];
        weight[k] = undropped * kept;
        d_raw[k] = turns.has(k) ? d_score * head.score.gain(raw_score) : 0.0f;
        slopes.own_total += d_raw[k];
        if (writes_edges && turns.has(k)) {
          *raw.at(raw_of_head, raw.by_position ? turns.position[k] : turns.edge[k]) = d_raw[k];
          if (!per_edge) continue;
          if (call.grad_edge_score) head.entry(call.grad_edge_score, turns.edge[k]) = d_raw[k];
          if (call.grad_bias) head.entry(call.grad_bias, turns.edge[k]) = d_score;
        }
      }

      EF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const float its_weight = EdgeTurns::share(weight, i);
        const float its_d_raw = S::kPairwise ? EdgeTurns::share(d_raw, i) : 0.0f;
        EF_UNROLL
        for (int c = 0; c < kLaneValues; ++c) {
          sums.value[c] += its_weight * grad[i][c];
          slopes.add(c, its_d_raw, source[i].key(c), query[i][c]);
        }
        if constexpr (Source<kForm>::kHasAttr) {
          if (!in.attr || !batch.has(i)) continue;
          Floats grad_attr, slope;
          EF_UNROLL
          for (int c = 0; c < kLaneValues; ++c) {
            slope[c] = head.score.key_slope(its_d_raw, query[i][c], source[i].key(c));
            grad_attr[c] = S::kHasAtt ? slope[c] * head.att[c] : slope[c] + its_weight * grad[i][c];
          }
          if (S::kHasAtt) grad_att.add_product(slope, source[i].attr_row);
          if (call.grad_attr) cols.store(call.grad_attr, turns.edge_of(i), grad_attr);
        }
      }
    });

    // Each chunk adds its own share to `grad_att`: which one completes a hub is up to timing.
    const Floats slope = slopes.finish(head.score);
    if (S::kHasAtt) grad_att.add_product(slope, own.key_row);
    EF_UNROLL
    for (int c = 0; c < kLaneValues; ++c) {
      if constexpr (S::kKeyIsValue) {
        sums.value[c] += slope[c] * head.att[c];
      } else {
        sums.key[kGathersKey ? c : 0] = slope[c];
      }
    }
    if (!complete_row(sums, call.by_src, lane, layout, space)) continue;
    cols.store(call.grad_value, lane.item.row, sums.value);
    if constexpr (kGathersKey) cols.store(call.grad_key, lane.item.row, sums.key);
    if (S::kScalar && head.exists() && lane.leads_head()) {
      head.entry(call.grad_key_scalar, lane.item.row) = sums.key[0];
    }
  }
  // EVOLVE-BLOCK-END
  if constexpr (S::kHasAtt) grad_att.write(cols, layout, att_sums);
}

template <Form kForm, bool kShortRows>
constexpr Tuning kByDestination =
    tuning_of<kForm>(kShortRows ? kShortByDestinationTuning : kByDestinationTuning);

// Columns are independent here, so any width is the same to this pass.
template <class S, Form kForm, bool kShortRows>
__global__ EF_TUNED((kByDestination<kForm, kShortRows>)) void backward_by_destination(
    AttentionBackward call, Layout layout, MergeSpace space, RawGradients raw, float* att_sums) {
  constexpr int kBatch = kByDestination<kForm, kShortRows>.batch;
  using EdgeTurns = Turns<kBatch, kForm == Form::kUsual>;
  constexpr int kOwn = EdgeTurns::kOwn;
  const AttentionInputs& in = call.in;
  EF_WALK((kByDestination<kForm, kShortRows>)) walk(call.by_dst, layout, true);
  const Lane& lane = walk.lane;
  const Head<kForm, S> head(in, call.shape, layout, lane);
  const Columns& cols = head.cols;
  float* const raw_of_head = raw.of_head(lane.head);
  // Where query and value are one tensor, this pass adds to what the other one wrote.
  const uint32_t row_bytes = call.shape.heads * call.shape.width * sizeof(Element);
  const Input<Element> joined{call.grad_query == call.grad_value ? call.grad_value : nullptr,
                              row_bytes};

  const BlockSum grad_att(S::kHasAtt);
  // EVOLVE-BLOCK-START by-destination for attention
  while (walk.next_item()) {
    const int dst = lane.item.row;
    const Row query = cols.load(in.query, dst, S::kHasAtt && lane.length() > 0);
    const Row so_far = cols.load(joined, dst, kProjectsQuery && joined && lane.has_row());
    Slopes<S, EdgeTurns> slopes;
    Source<kForm> source[kBatch];
    float d_raw[kOwn];
    const auto load = [&](const EdgeBatch<kBatch>& batch) {
      const EdgeTurns turns(batch);
      EF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        source[i].key_row = cols.load(in.key, batch.neighbour[i], S::kPairwise && batch.has(i));
        source[i].load_attr(in, cols, turns.edge_of(i));
      }
      EF_UNROLL
      for (int k = 0; k < kOwn; ++k) {
        d_raw[k] = turns.has(k) && head.exists() ? __ldg(raw.at(raw_of_head, turns.edge[k])) : 0.0f;
      }
    };
    walk.for_each_batch(load, [&](const EdgeBatch<kBatch>&) {
      EF_UNROLL
      for (float own : d_raw) slopes.own_total += own;
      if constexpr (S::kPairwise) {
        EF_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          const float its_d_raw = EdgeTurns::share(d_raw, i);
          EF_UNROLL
          for (int c = 0; c < kLaneValues; ++c)
            slopes.add(c, its_d_raw, query[c], source[i].key(c));
        }
      }
    });

    Floats slope = slopes.finish(head.score);
    if (S::kHasAtt) grad_att.add_product(slope, query);
    if (!complete_row(slope, call.by_dst, lane, layout, space)) continue;
    if constexpr (S::kScalar) {
      if (head.exists() && lane.leads_head()) head.entry(call.grad_query_scalar, dst) = slope[0];
    } else {
      if constexpr (S::kHasAtt) {
        const Floats att = cols.load_floats(S::kPairwise ? in.att : in.query_att, 0, true);
        EF_UNROLL
        for (int c = 0; c < kLaneValues; ++c) {
          slope[c] = __fmul_rn(slope[c], att[c]);
          // Rounded first, to get the bits that autograd's own sum would have.
          if (kProjectsQuery) slope[c] = to_float(to_element(slope[c])) + so_far[c];
        }
      }
      cols.store(call.grad_query, dst, slope);
    }
  }
  // EVOLVE-BLOCK-END
  if constexpr (S::kHasAtt) grad_att.write(cols, layout, att_sums);
}

template <Form kForm>
void run_backward(const AttentionBackward& call, const Layout& whole, const Runtime& runtime) {
  const Rows &by_src = call.by_src, &by_dst = call.by_dst;
  const auto buffer =
      runtime.allocate(int64_t{by_dst.num_rows} * call.shape.heads * sizeof(RowSummary));
  auto* summaries = static_cast<RowSummary*>(buffer.get());
  if (by_dst.num_rows > 0) {
    const int64_t lanes = int64_t{by_dst.num_rows} << whole.group_shift;
    const dim3 grid(ceil_div<int64_t>(lanes, kBlockThreads), 1, whole.head_strips);
    launch_early(summarise_rows<kForm>, {grid, kBlockThreads}, runtime, call, whole, summaries);
  }

  const Layout src_layout = feature_layout(call.shape, by_src.launch.strip_bytes, true);
  const Layout dst_layout = feature_layout(call.shape, by_dst.launch.strip_bytes, true);
  Geometry src_geometry = walk_geometry(by_src, src_layout, kBySource<kForm>);
  constexpr bool kHasShortForm = kForm == Form::kUsual && Score::kPairwise && !kHalf;
  const bool is_short = has_short_rows(by_dst);
  Geometry dst_geometry =
      walk_geometry(by_dst, dst_layout,
                    is_short ? kByDestination<kForm, kHasShortForm> : kByDestination<kForm, false>);
  for (Geometry* each : {&src_geometry, &dst_geometry}) {
    each->shared_bytes = Score::kHasAtt ? BlockSum::bytes(each->block.x) : 0;
  }
  // GATv2's `att` gets a share from each pass. GAT has a vector for each.
  const int64_t src_blocks = src_geometry.grid.x, dst_blocks = dst_geometry.grid.x;
  ColumnSums att(call.grad_att, src_blocks + (Score::kPairwise ? dst_blocks : 0), call.shape,
                 runtime);
  ColumnSums query_att(call.grad_query_att, dst_blocks, call.shape, runtime);
  const int strip_heads = std::min(src_layout.group_heads(), call.shape.heads);
  const auto raw_buffer = runtime.allocate(int64_t{by_src.num_edges} * src_layout.head_strips *
                                           strip_heads * sizeof(float));
  const RawGradients raw{static_cast<float*>(raw_buffer.get()), by_src.num_edges, strip_heads,
                         call.source_positions && !call.in.attr};
  AttentionBackward second = call;
  if (raw.by_position) second.by_dst.edges = const_cast<int32_t*>(call.source_positions);
  launch_walk<SourceGradients<Score>>(backward_by_source<Score, kForm>, src_geometry, call, by_src,
                                      src_layout, runtime, summaries, raw,
                                      call.grad_scores || has_edge_terms(call.in),
                                      call.in.dropout.seed != nullptr, att.block_sums());
  if (call.grad_query || call.grad_query_scalar) {
    launch_walk<Floats>(is_short ? backward_by_destination<Score, kForm, kHasShortForm>
                                 : backward_by_destination<Score, kForm, false>,
                        dst_geometry, second, by_dst, dst_layout, runtime, raw,
                        Score::kPairwise ? att.block_sums(src_blocks) : query_att.block_sums());
  }
  att.finish();
  query_att.finish();
}

}  // namespace
}  // namespace edgefuse
