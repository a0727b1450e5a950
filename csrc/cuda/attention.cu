// Fused attention: SDDMM, online softmax and SpMM in one pass by destination. The launches of the
// backward pass are here too. A build unit holds one score.
#include "cuda/attention_backward.cuh"
#include "cuda/pad.h"
#include "cuda/tile_attention.h"

namespace edgefuse {
namespace {

template <Form kForm>
constexpr Tuning kForward = tuning_of<kForm>(kAttendTuning);

// The per-edge options that a kernel is compiled with. Those left out cost no registers.
enum class Extras { kNothing, kDropout, kEverything };

template <Form kForm, Extras kExtras>
__global__ EF_TUNED(kForward<kForm>) void attend(Attention call, Layout layout, MergeSpace space,
                                                 bool has_extras) {
  const bool has_tensors = kExtras == Extras::kEverything && has_extras;
  const bool per_edge = kExtras == Extras::kDropout || has_tensors;
  constexpr int kBatch = kForward<kForm>.batch;
  using Owned = OwnedEdges<kBatch, kForm == Form::kUsual>;
  constexpr int kOwn = Owned::kOwn;
  const AttentionInputs& in = call.in;
  EF_WALK(kForward<kForm>) walk(call.by_dst, layout, per_edge);
  const Lane& lane = walk.lane;
  const Head<kForm> head(in, call.shape, layout, lane);
  const DropoutMask mask(in.dropout, lane.head);

  // EVOLVE-BLOCK-START attend for attention
  while (walk.next_item()) {
    const int dst = lane.item.row;
    Row query;
    float query_part;
    const auto prepare = [&] {
      query = head.query_of(head.cols, dst);
      query_part = head.query_part(dst);
      if constexpr (kScoresPacked<kForm>) {  // or its maximum would hide an infinite query
        EF_UNROLL
        for (uint32_t& word : query.words) word = infinity_as_nan(word);
      }
    };
    WeightedValues state;
    Source<kForm> source[kBatch];
    float raw[kOwn];
    EdgeTerms terms[kOwn] = {};
    const auto load = [&](const EdgeBatch<kBatch>& batch) {
      const Owned owned(batch);
      EF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        source[i] = {in, head.cols, batch.neighbour[i], owned.edge_of(i)};
      }
      EF_UNROLL
      for (int k = 0; k < kOwn; ++k) {
        if (Score::kScalar) raw[k] = head.scalar(in.key_scalar, owned.neighbour[k]);
        if (has_tensors) terms[k] = head.edge_terms(owned.edge[k]);
      }
    };
    walk.for_each_batch(load, prepare, [&](const EdgeBatch<kBatch>& batch) {
      const Owned owned(batch);
      if constexpr (!Score::kScalar) {
        float parts[kBatch];
        EF_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          parts[i] = head.template score_part<false>(query, source[i], dst, batch.neighbour[i],
                                                     owned.edge_of(i));
        }
        Owned::reduce_scatter(parts, raw);
        Owned::finish_sums(raw, layout);
      }
      float score[kOwn], weight[kOwn], highest = -INFINITY;
      EF_UNROLL
      for (int k = 0; k < kOwn; ++k) {
        score[k] = head.finish(raw[k], query_part, terms[k], owned.has(k));
        highest = fmaxf(highest, score[k]);
      }
      const float rescale = state.softmax.update_max(Owned::highest(highest));
      EF_UNROLL
      for (int k = 0; k < kOwn; ++k) {
        weight[k] = state.softmax.add(score[k]);
        if (!per_edge) continue;
        weight[k] *= mask(owned.edge[k]);
        if (has_tensors && call.scores && owned.has(k) && owned.writes(lane) && head.exists()) {
          head.entry(call.scores, owned.edge[k]) = score[k];
        }
      }

      EF_UNROLL
      for (int c = 0; c < kLaneValues; ++c) state.values[c] *= rescale;
      EF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const float shared = Owned::broadcast(weight, i);
        EF_UNROLL
        for (int c = 0; c < kLaneValues; ++c) state.values[c] += shared * source[i].value(c);
      }
    });
    state.softmax.sum = Owned::total(state.softmax.sum);
    if (!merge_chunks(state, call.by_dst, lane, layout, space)) continue;

    const SoftmaxStats stats = state.softmax.finish(lane.length() > 0);
    EF_UNROLL
    for (int c = 0; c < kLaneValues; ++c) state.values[c] *= stats.inverse_sum;
    head.cols.store(call.out, dst, state.values);
    if (head.exists() && lane.leads_head()) head.entry(call.stats, dst) = stats;
  }
  // EVOLVE-BLOCK-END
}

// Tested on the host, because a kernel would test each pointer again in every batch.
inline bool has_edge_terms(const AttentionInputs& in) { return in.bias || in.edge_score; }

// Calls run.operator()<form>() with the form that a call needs.
template <class Run>
void with_form(const AttentionInputs& in, const Layout& layout, Run run) {
  if (in.attr || layout.strips_per_head > 1) return run.template operator()<Form::kGeneral>();
  const bool has_odd_slope = kScoresPacked<Form::kUsual> && !(in.constant > 0 && in.constant < 1);
  if (layout.has_narrow_heads() || has_odd_slope) return run.template operator()<Form::kNarrow>();
  run.template operator()<Form::kUsual>();
}

// Holds the block sums of one launch, and adds them up into `total`, if that is not null.
class ColumnSums {
 public:
  ColumnSums(float* total, int64_t num_blocks, const Shape& shape, const Runtime& runtime)
      : total_(total), num_rows_(num_blocks), width_(shape.heads * shape.width), runtime_(runtime) {
    if (total) rows_ = runtime.allocate(num_rows_ * width_ * sizeof(float));
  }

  float* block_sums(int64_t first_block = 0) const {
    return rows_ ? static_cast<float*>(rows_.get()) + first_block * width_ : nullptr;
  }

  void finish() {
    if (!total_) return;
    do {
      const int64_t remaining = std::max<int64_t>(ceil_div<int64_t>(num_rows_, kSumRows), 1);
      auto next = remaining > 1 ? runtime_.allocate(remaining * width_ * sizeof(float)) : nullptr;
      const dim3 grid(remaining, ceil_div(width_, kWarpLanes)), block(kWarpLanes, kSumWarps);
      launch_pdl(sum_rows, {grid, block}, runtime_, block_sums(), num_rows_, width_,
                 next ? static_cast<float*>(next.get()) : total_);
      rows_ = std::move(next);
      num_rows_ = remaining;
    } while (rows_);
  }

 private:
  float* total_;
  int64_t num_rows_;
  int width_;
  const Runtime& runtime_;
  std::shared_ptr<void> rows_;
};

template <Form kForm>
void run_backward(AttentionBackward call, const Layout& whole, const Runtime& runtime) {
  const Rows &by_src = call.by_src, &by_dst = call.by_dst;
  const auto buffer =
      runtime.allocate(int64_t{by_dst.num_rows} * call.shape.heads * sizeof(RowSummary));
  auto* summaries = static_cast<RowSummary*>(buffer.get());
  if (by_dst.num_rows > 0) {
    const int64_t lanes = int64_t{by_dst.num_rows} << whole.group_shift;
    const dim3 grid(ceil_div<int64_t>(lanes, kBlockThreads), 1, whole.head_strips);
    launch_pdl(summarise_rows<kForm>, {grid, kBlockThreads}, runtime, call, whole, summaries);
  }

  std::shared_ptr<void> flag;
  if (!call.grad_scores && suits_tiles(call.in, call.shape)) {
    flag = try_on_tiles(call, summaries, runtime);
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
    each->shared_bytes = Score::kHasAtt ? each->block.x * sizeof(Floats) : 0;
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
  const bool has_tensors = call.grad_scores || has_edge_terms(call.in);
  const bool drops = call.in.dropout.seed;
  auto by_source = backward_by_source<Score, kForm>;
  if constexpr (kForm == Form::kUsual && Score::kPairwise && kHalf) {  // the others gain nothing
    if (!has_tensors && !drops) by_source = backward_by_source<Score, kForm, false>;
  }
  launch_walk<SourceGradients<Score>>(by_source, src_geometry, call, by_src, src_layout, runtime,
                                      summaries, raw, has_tensors, drops, att.block_sums());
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

void run(const Attention& given, const Runtime& runtime) {
  Attention call = given;
  std::shared_ptr<void> flag;
  if (!call.scores && suits_tiles(call.in, call.shape)) flag = try_on_tiles(call, runtime);

  const Rows& rows = call.by_dst;
  const Layout layout = feature_layout(call.shape, rows.launch.strip_bytes, true);
  const bool has_tensors = call.in.attr || call.scores || has_edge_terms(call.in);
  const bool drops = call.in.dropout.seed;
  with_form(call.in, layout, [&]<Form kForm>() {
    auto kernel = attend<kForm, Extras::kEverything>;
    if constexpr (kForm == Form::kUsual && !kGathersKey) {  // specialising the others gains nothing
      if (!has_tensors)
        kernel = drops ? attend<kForm, Extras::kDropout> : attend<kForm, Extras::kNothing>;
    }
    launch_walk<WeightedValues>(kernel, walk_geometry(rows, layout, kForward<kForm>), call, rows,
                                layout, runtime, has_tensors || drops);
  });
}

void run(const AttentionBackward& call, const Runtime& runtime) {
  const Layout layout = feature_layout(call.shape, kWholeRows, true);
  with_form(call.in, layout, [&]<Form kForm>() { run_backward<kForm>(call, layout, runtime); });
}

}  // namespace edgefuse
