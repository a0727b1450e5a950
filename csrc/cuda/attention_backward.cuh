// Attention's backward pass, with no atomics. The pass by source recomputes the weights, sums the
// gradients of key and value, and stores d_raw, the gradient of the raw score, for each edge and
// head. The pass by destination is then an SpMM that reads no value, and for GAT no row at all.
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
  float delta;       // grad_out . out, FlashAttention's D: the softmax's derivative subtracts it
  float query_part;  // a dot product has none; the tiles get log2 of the softmax's sum here
};

template <Form kForm>
__global__ __launch_bounds__(kBlockThreads) void summarise_rows(AttentionBackward call,
                                                                Layout layout,
                                                                RowSummary* summaries) {
  pdl_wait();
  const Lane lane(layout);
  const int64_t place = (int64_t{blockIdx.x} * kBlockThreads + threadIdx.x) >> layout.group_shift;
  const int dst = place < call.by_dst.num_rows ? place : kNone;
  const Head<kForm> head(call.in, call.shape, layout, lane);
  const bool writes = dst != kNone && head.exists() && lane.leads_head();
  const SoftmaxStats stats = writes ? head.entry(call.stats, dst) : SoftmaxStats{};
  RowSummary summary{stats, head.row_dot(call.grad_out, dst, call.out, dst), head.query_part(dst)};
  if (kAttendsOnTiles) summary.query_part = stats.max * kLog2E - __log2f(stats.inverse_sum);
  if (writes) head.entry(summaries, dst) = summary;
}

__device__ RowSummary load_summary(const RowSummary* summary, bool wanted) {
  const float4 fields = wanted ? __ldg(reinterpret_cast<const float4*>(summary)) : float4{};
  return {{fields.x, fields.y}, fields.z, fields.w};
}

// d_raw between the passes: [strip, edge, head of the strip]. With `by_position`, edges are in the
// writer's CSR order, since scattered partial-sector writes cost several times what reads do.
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

// The sum over an item's edges of d_raw times the derivative of the score's term by query or by
// key, without `att`. For a score that is not pairwise, that derivative is 1.
template <class S, Form kForm, class Owned>
struct DerivativeSums {
  Floats sums{};
  float own_total = 0.0f;  // of d_raw, over the edges that this lane owns

  template <bool kIsBySource>
  __device__ void add(int c, float d_raw, const Row& query, const Source<kForm>& source) {
    if constexpr (kScoresPacked<kForm>) {
      const uint32_t q = query.words[c / kWordValues], k = source.key_row.words[c / kWordValues];
      const auto is_positive = kIsBySource ? exceeds(q, negated(k)) : exceeds(k, negated(q));
      if (is_positive[c % kWordValues]) sums[c] += d_raw;
    } else if constexpr (S::kPairwise) {
      const float key = source.key(c);
      S::add_derivative(sums[c], d_raw, kIsBySource ? key : query[c], kIsBySource ? query[c] : key);
    }
  }
  __device__ Floats finish(const S& score) const {
    const float total = S::kPairwise && !S::kHasAtt ? 0.0f : Owned::total(own_total);
    Floats derivs;
    EF_UNROLL
    for (int c = 0; c < kLaneValues; ++c) {
      derivs[c] = total;
      if constexpr (S::kPairwise) derivs[c] = score.finish_derivative(sums[c], total);
    }
    return derivs;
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

// A term with `att` is piecewise linear in query and key. So the gradient of `att` is each node's
// row times its sum of derivatives, and needs no work for each edge.
template <class S, Form kForm, bool kHasExtras = true>
__global__ EF_TUNED(kBySource<kForm>) void backward_by_source(AttentionBackward call, Layout layout,
                                                              MergeSpace space,
                                                              const RowSummary* summaries,
                                                              RawGradients raw, bool per_edge,
                                                              bool drops, float* att_sums) {
  if constexpr (!kHasExtras) per_edge = drops = false;
  constexpr int kBatch = kBySource<kForm>.batch;
  using Owned = OwnedEdges<kBatch, kForm == Form::kUsual>;
  constexpr int kOwn = Owned::kOwn;
  const AttentionInputs& in = call.in;
  EF_WALK(kBySource<kForm>) walk(call.by_src, layout, per_edge || drops || !raw.by_position);
  const Lane& lane = walk.lane;
  const Head<kForm, S> head(in, call.shape, layout, lane);
  const Columns& cols = head.cols;
  const DropoutMask mask(in.dropout, lane.head);
  float* const raw_of_head = raw.of_head(lane.head);
  const bool writes_edges = Owned::writes(lane) && head.exists();

  const BlockSum grad_att(S::kHasAtt);
  // EVOLVE-BLOCK-START by-source for attention
  while (walk.next_item()) {
    const int src = lane.length() > 0 ? lane.item.row : kNone;
    const Source<kForm> own(in, cols, src, kNone);
    float key_part = 0.0f;
    const auto prepare = [&] {
      if (S::kScalar) key_part = head.scalar(in.key_scalar, src);
      if (kProjectsQuery)
        key_part = head.total(head.template score_part<true>({}, own, kNone, src, kNone));
    };

    SourceGradients<S> sums;
    DerivativeSums<S, kForm, Owned> derivs;
    Row grad[kBatch], query[kBatch];
    Source<kForm> source[kBatch];
    RowSummary dst[kOwn];
    EdgeTerms terms[kOwn] = {};
    float grad_score[kOwn] = {};
    const auto load = [&](const EdgeBatch<kBatch>& batch) {
      const Owned owned(batch);
      EF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        query[i] = head.query_of(cols, batch.neighbour[i]);
        grad[i] = cols.load(call.grad_out, batch.neighbour[i], batch.has(i));
        source[i] = own;
        source[i].load_attr(in, cols, owned.edge_of(i));
      }
      EF_UNROLL
      for (int k = 0; k < kOwn; ++k) {
        dst[k] =
            load_summary(&head.entry(summaries, owned.neighbour[k]), owned.has(k) && head.exists());
        if (!per_edge) continue;
        terms[k] = head.edge_terms(owned.edge[k]);
        grad_score[k] = head.scalar(call.grad_scores, owned.edge[k]);
      }
    };
    walk.for_each_batch(load, prepare, [&](const EdgeBatch<kBatch>& batch) {
      const Owned owned(batch);
      // d(weight), and then the raw scores.
      constexpr int kDots = S::kPairwise ? 2 : 1;
      float parts[kBatch], dots[kDots * kOwn], weight[kOwn], d_raw[kOwn];
      EF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        parts[i] = head.weight_part(call.grad_out, grad[i], source[i], batch.neighbour[i], src,
                                    owned.edge_of(i));
      }
      Owned::reduce_scatter(parts, dots);
      if constexpr (S::kPairwise) {
        EF_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          parts[i] = head.template score_part<true>(query[i], source[i], batch.neighbour[i], src,
                                                    owned.edge_of(i));
        }
        Owned::reduce_scatter(parts, dots + kOwn);
      }
      Owned::finish_sums(dots, layout);

      EF_UNROLL
      for (int k = 0; k < kOwn; ++k) {
        float raw_score = S::kPairwise ? dots[(kDots - 1) * kOwn + k] : key_part;
        const float score = head.finish(raw_score, dst[k].query_part, terms[k], owned.has(k));
        const float undropped = dst[k].stats.weight(score);
        const float kept = drops ? mask(owned.edge[k]) : 1.0f;
        const float d_score = undropped * (kept * dots[k] - dst[k].delta) + grad_score[k];
        weight[k] = undropped * kept;
        d_raw[k] = owned.has(k) ? d_score * head.score.gain(raw_score) : 0.0f;
        derivs.own_total += d_raw[k];
        if (writes_edges && owned.has(k)) {
          *raw.at(raw_of_head, raw.by_position ? owned.position[k] : owned.edge[k]) = d_raw[k];
          if (!per_edge) continue;
          if (call.grad_edge_score) head.entry(call.grad_edge_score, owned.edge[k]) = d_raw[k];
          if (call.grad_bias) head.entry(call.grad_bias, owned.edge[k]) = d_score;
        }
      }

      EF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const float its_weight = Owned::broadcast(weight, i);
        const float its_d_raw = S::kPairwise ? Owned::broadcast(d_raw, i) : 0.0f;
        EF_UNROLL
        for (int c = 0; c < kLaneValues; ++c) {
          sums.value[c] += its_weight * grad[i][c];
          derivs.template add<true>(c, its_d_raw, query[i], source[i]);
        }
        if constexpr (Source<kForm>::kHasAttr) {
          if (!in.attr || !batch.has(i)) continue;
          Floats grad_attr, deriv;
          EF_UNROLL
          for (int c = 0; c < kLaneValues; ++c) {
            deriv[c] = head.score.key_derivative(its_d_raw, query[i][c], source[i].key(c));
            grad_attr[c] = S::kHasAtt ? deriv[c] * head.att[c] : deriv[c] + its_weight * grad[i][c];
          }
          if (S::kHasAtt) grad_att.add_product(deriv, source[i].attr_row);
          if (call.grad_attr) cols.store(call.grad_attr, owned.edge_of(i), grad_attr);
        }
      }
    });

    // Each chunk adds its own share to `grad_att`, since timing decides which one merges a hub.
    const Floats deriv = derivs.finish(head.score);
    if (S::kHasAtt) grad_att.add_product(deriv, own.key_row);
    EF_UNROLL
    for (int c = 0; c < kLaneValues; ++c) {
      if constexpr (S::kKeyIsValue) {
        sums.value[c] += deriv[c] * head.att[c];
      } else {
        sums.key[kGathersKey ? c : 0] = deriv[c];
      }
    }
    if (!merge_chunks(sums, call.by_src, lane, layout, space)) continue;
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

// Columns are independent here, so wide heads need no special case.
template <class S, Form kForm, bool kShortRows>
__global__ EF_TUNED((kByDestination<kForm, kShortRows>)) void backward_by_destination(
    AttentionBackward call, Layout layout, MergeSpace space, RawGradients raw, float* att_sums) {
  constexpr int kBatch = kByDestination<kForm, kShortRows>.batch;
  using Owned = OwnedEdges<kBatch, kForm == Form::kUsual>;
  constexpr int kOwn = Owned::kOwn;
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
    DerivativeSums<S, kForm, Owned> derivs;
    Source<kForm> source[kBatch];
    float d_raw[kOwn];
    const auto load = [&](const EdgeBatch<kBatch>& batch) {
      const Owned owned(batch);
      EF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        source[i].key_row = cols.load(in.key, batch.neighbour[i], S::kPairwise && batch.has(i));
        source[i].load_attr(in, cols, owned.edge_of(i));
      }
      EF_UNROLL
      for (int k = 0; k < kOwn; ++k) {
        d_raw[k] = owned.has(k) && head.exists() ? __ldg(raw.at(raw_of_head, owned.edge[k])) : 0.0f;
      }
    };
    walk.for_each_batch(load, [&](const EdgeBatch<kBatch>&) {
      EF_UNROLL
      for (float own : d_raw) derivs.own_total += own;
      if constexpr (S::kPairwise) {
        EF_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          const float its_d_raw = Owned::broadcast(d_raw, i);
          EF_UNROLL
          for (int c = 0; c < kLaneValues; ++c) {
            derivs.template add<false>(c, its_d_raw, query, source[i]);
          }
        }
      }
    });

    Floats deriv = derivs.finish(head.score);
    if (S::kHasAtt) grad_att.add_product(deriv, query);
    if (!merge_chunks(deriv, call.by_dst, lane, layout, space)) continue;
    if constexpr (S::kScalar) {
      if (head.exists() && lane.leads_head()) head.entry(call.grad_query_scalar, dst) = deriv[0];
    } else {
      if constexpr (S::kHasAtt) {
        const Floats att = cols.load_floats(S::kPairwise ? in.att : in.query_att, 0, true);
        EF_UNROLL
        for (int c = 0; c < kLaneValues; ++c) {
          deriv[c] = __fmul_rn(deriv[c], att[c]);
          // Rounded first, to get the bits that autograd's own sum would have.
          if (kProjectsQuery) deriv[c] = to_float(to_element(deriv[c])) + so_far[c];
        }
      }
      cols.store(call.grad_query, dst, deriv);
    }
  }
  // EVOLVE-BLOCK-END
  if constexpr (S::kHasAtt) grad_att.write(cols, layout, att_sums);
}

}  // namespace
}  // namespace edgefuse
