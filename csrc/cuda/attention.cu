// Attention's forward pass, by destination, with a running softmax. A build unit holds one score.
#include "cuda/attention_backward.cuh"
#include "cuda/attention_scores.cuh"
#include "cuda/pad.cuh"

namespace edgefuse {
namespace {

struct WeightedValues {
  Floats values{};
  SoftmaxState softmax;

  __device__ void merge(const WeightedValues& other) {
    const auto factors = softmax.merge(other.softmax);
    EF_UNROLL
    for (int c = 0; c < kLaneValues; ++c) {
      values[c] = values[c] * factors.own + other.values[c] * factors.other;
    }
  }
};

template <Form kForm>
constexpr Tuning kForward = tuning_of<kForm>(kAttendTuning);

// The most that a kernel can do for each edge. What it cannot costs it no registers.
enum class Extras { kNothing, kDropout, kEverything };

template <Form kForm, Extras kExtras>
__global__ EF_TUNED(kForward<kForm>) void attend(Attention call, Layout layout, MergeSpace space,
                                                 bool has_extras) {
  const bool has_tensors = kExtras == Extras::kEverything && has_extras;
  const bool per_edge = kExtras == Extras::kDropout || has_tensors;
  constexpr int kBatch = kForward<kForm>.batch;
  using EdgeTurns = Turns<kBatch, kForm == Form::kUsual>;
  constexpr int kOwn = EdgeTurns::kOwn;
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
    };
    WeightedValues state;
    Source<kForm> source[kBatch];
    float raw[kOwn];
    EdgeTerms terms[kOwn] = {};
    const auto load = [&](const EdgeBatch<kBatch>& batch) {
      const EdgeTurns turns(batch);
      EF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        source[i] = {in, head.cols, batch.neighbour[i], turns.edge_of(i)};
      }
      EF_UNROLL
      for (int k = 0; k < kOwn; ++k) {
        if (Score::kScalar) raw[k] = head.scalar(in.key_scalar, turns.neighbour[k]);
        if (has_tensors) terms[k] = head.edge_terms(turns.edge[k]);
      }
    };
    walk.for_each_batch(load, prepare, [&](const EdgeBatch<kBatch>& batch) {
      const EdgeTurns turns(batch);
      if constexpr (!Score::kScalar) {
        float parts[kBatch];
        EF_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          parts[i] = head.score_part(query, source[i], dst, batch.neighbour[i], turns.edge_of(i));
        }
        EdgeTurns::hand_over(parts, raw);
        EdgeTurns::finish_sums(raw, layout);
      }
      float score[kOwn], weight[kOwn], highest = -INFINITY;
      EF_UNROLL
      for (int k = 0; k < kOwn; ++k) {
        score[k] = head.finish(raw[k], query_part, terms[k], turns.has(k));
        highest = fmaxf(highest, score[k]);
      }
      const float rescale = state.softmax.raise_to(EdgeTurns::highest(highest));
      EF_UNROLL
      for (int k = 0; k < kOwn; ++k) {
        weight[k] = state.softmax.add(score[k]);
        if (!per_edge) continue;
        weight[k] *= mask(turns.edge[k]);
        if (has_tensors && call.scores && turns.has(k) && turns.writes(lane) && head.exists()) {
          head.entry(call.scores, turns.edge[k]) = score[k];
        }
      }

      EF_UNROLL
      for (int c = 0; c < kLaneValues; ++c) state.values[c] *= rescale;
      EF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const float shared = EdgeTurns::share(weight, i);
        EF_UNROLL
        for (int c = 0; c < kLaneValues; ++c) state.values[c] += shared * source[i].value(c);
      }
    });
    state.softmax.sum = EdgeTurns::total(state.softmax.sum);
    if (!complete_row(state, call.by_dst, lane, layout, space)) continue;

    const SoftmaxStats stats = state.softmax.finish(lane.length() > 0);
    EF_UNROLL
    for (int c = 0; c < kLaneValues; ++c) state.values[c] *= stats.inverse_sum;
    head.cols.store(call.out, dst, state.values);
    if (head.exists() && lane.leads_head()) head.entry(call.stats, dst) = stats;
  }
  // EVOLVE-BLOCK-END
}

}  // namespace

void run(const Attention& call, const Runtime& runtime) {
  const Rows& rows = call.by_dst;
  const Layout layout = feature_layout(call.shape, rows.launch.strip_bytes, true);
  const bool has_tensors = call.in.attr || call.scores || has_edge_terms(call.in);
  const bool drops = call.in.dropout.seed;
  with_form(call.in, layout, [&]<Form kForm>() {
    auto kernel = attend<kForm, Extras::kEverything>;
    if constexpr (kForm == Form::kUsual && !kGathersKey) {  // the others gain nothing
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
