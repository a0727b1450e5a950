// Attention's backward pass. The pass by destination recomputes the weights, and stores two floats
// for each edge and head. The pass by source then needs no scores.
#pragma once

#include "cpu/attention_scores.h"

namespace edgefuse {
namespace {

// The gradient of a parameter that all rows share. Tasks add to rows of their own, and those are
// summed in order, so the result does not depend on the threads.
class TaskSums {
 public:
  TaskSums(float* total, int64_t num_tasks, const Shape& shape)
      : total_(total), shape_(shape), sums_(total ? (num_tasks + 1) * columns() : 0) {}

  float* of(int64_t task) { return total_ ? &sums_[(task + 1) * columns()] : nullptr; }

  void finish() {
    if (!total_) return;
    for (size_t i = columns(); i < sums_.size(); i += columns()) {
      add_states(columns())(sums_.data(), &sums_[i]);
    }
    store_row(total_, 0, shape_, [&](int column) { return load(&sums_[column]); });
  }

 private:
  int64_t columns() const { return shape_.heads * shape_.pitch; }

  float* total_;
  Shape shape_;
  std::vector<float> sums_;
};

// A row's sums of a score's slopes: see kPairwise in scores.h.
int num_slopes(const Shape& shape) { return shape.heads * (Score::kPairwise ? shape.pitch : 1); }

EF_INLINE Vec slopes_at(const float* slopes, int head, int column) {
  return Score::kPairwise ? load(slopes + column) : splat(slopes[head]);
}

// GAT: adds a node's row, times its head's sum of d(raw), to the gradient of an att vector.
void add_projection_gradient(float* grad_att, const Element* row, const float* slopes,
                             const Shape& shape) {
  for (int head = 0; head < shape.heads; ++head) {
    for_each_vector(head, shape,
                    [&](int c) { add_to(grad_att + c, load(row + c) * slopes[head]); });
  }
}

// What a head of the backward pass keeps behind the row's slopes.
struct FinishedHead {
  float query_part;
  float mean;  // the weighted mean of d(weight) over the row, which the softmax subtracts
};

// What the backward pass knows of one head of a block. The softmax turns the first pair into the
// second.
struct BlockGradients {
  PerEdge key_parts, d_weights;
  PerEdge kept_weights, d_raw;
};

// What the pass by destination leaves for the pass by source, which then needs no scores.
struct alignas(8) EdgeGradient {
  float weight;  // after dropout
  float d_raw;
};

struct Backward : AttentionBackward {
  EdgeGradient* edge_gradients;  // [E, heads]
};

// Returns the sum of d(raw).
template <class S, bool kHasAttr>
EF_INLINE float through_softmax(const Backward& call, const Edges<S, kHasAttr>& edges, int head,
                                SoftmaxStats stats, FinishedHead row, BlockGradients& of) {
  const Block& block = edges.block;
  PerEdge d_bias;
  Vec sum{};
  block.for_each_vector([&](int64_t first) {
    const Vec raw = edges.raw(head, first, of.key_parts, row.query_part);
    const Vec weights =
        exp_nonpositive(edges.scores(head, first, raw) - stats.max) * stats.inverse_sum;
    const Vec kept = edges.dropout_factors(head, first);
    const Vec d_scores = weights * (kept * of.d_weights.lanes(first) - row.mean) +
                         edges.entries(call.grad_scores, head, first);
    const Vec d_raw = d_scores * S{call.in.constant}.gain(raw);
    d_bias.set_lanes(first, d_scores);
    of.kept_weights.set_lanes(first, weights * kept);
    of.d_raw.set_lanes(first, d_raw);
    sum += block.where_live(first, d_raw, 0.0f);
  });
  block.for_each_edge([&](int64_t i) {
    call.edge_gradients[edges.index(i, head)] = {of.kept_weights[i], of.d_raw[i]};
  });
  if (call.grad_edge_score) {
    block.for_each_edge(
        [&](int64_t i) { call.grad_edge_score[edges.index(i, head)] = of.d_raw[i]; });
  }
  if (call.grad_bias) {
    block.for_each_edge([&](int64_t i) { call.grad_bias[edges.index(i, head)] = d_bias[i]; });
  }
  return sum_lanes(sum);
}

// Adds a block to the slopes of a pairwise score, and writes the gradient of its attr.
template <class S, bool kHasAttr>
EF_INLINE void through_score(const Backward& call, const Edges<S, kHasAttr>& edges, int head,
                             const Element* grad, const BlockGradients& of, float* slopes) {
  const Block& block = edges.block;
  const S score{call.in.constant};
  sum_over_edges<Edges<S, kHasAttr>::kWidest>(
      block, head, edges.shape, slopes, edges.value_prefetcher(), [&](int64_t i, int64_t c) {
        return score.query_slope(splat(of.d_raw[i]), edges.query(c), edges.key(i, c));
      });
  if (kHasAttr && call.grad_attr) {
    block.for_each_edge([&](int64_t i) {
      store_head(call.grad_attr, block.edge(i), head, edges.shape, [&](int64_t c) {
        Vec sum = score.key_slope(splat(of.d_raw[i]), edges.query(c), edges.key(i, c));
        if (S::kHasAtt) sum *= edges.att(c);
        return S::kKeyIsValue ? sum : sum + load(grad + c) * of.kept_weights[i];
      });
    });
  }
}

template <class S, bool kHasAttr>
void backward_by_destination(const Backward& call, const Runtime& runtime) {
  const AttentionInputs& in = call.in;
  const Shape shape = call.shape;
  const int size = num_slopes(shape);
  TaskSums grad_query_att(call.grad_query_att, Tasks(call.by_dst).size(), shape);
  reduce_rows(
      call.by_dst, size + shape.heads * sizeof(FinishedHead) / sizeof(float), runtime,
      [&](const Work& work, float* slopes) {
        prefetch_next_row(work, shape, in.query, call.grad_out, call.out);
        const Element *grad = call.grad_out.at(work.row), *out = call.out.at(work.row);
        const SoftmaxStats* stats = call.stats + int64_t{work.row} * shape.heads;
        FinishedHead* heads = reinterpret_cast<FinishedHead*>(slopes + size);
        for (int head = 0; head < shape.heads; ++head) {
          heads[head] = {
              query_part(in, shape, work.row, head),
              sum_over_head(head, shape, [&](int c) { return load(grad + c) * load(out + c); })};
        }
        for_each_block(call.by_dst, work, kBlockEdges, [&](const Block& block) {
          const Edges<S, kHasAttr> edges(in, shape, block, work.row);
          block.prefetch_entries(call.edge_gradients, shape.heads);
          // A pairwise score fetches them in its last step, which would else leave memory idle.
          const auto prefetch_values = [&](int64_t i, auto strip) {
            if (!S::kPairwise) edges.value_prefetcher()(i, strip);
          };
          for_each_head_group(shape.heads, [&](const HeadGroup& group) {
            BlockGradients of[kGroupHeads];
            group.for_each([&](int head, int g) {
              edges.score_keys(head, of[g].key_parts);
              sum_over_columns<edges.kWidest>(
                  block, head, shape, of[g].d_weights, prefetch_values,
                  [&](int64_t i, int64_t c) { return load(grad + c) * edges.value(i, c); });
            });
            group.for_each([&](int head, int g) {
              const float sum = through_softmax(call, edges, head, stats[head], heads[head], of[g]);
              if (!S::kPairwise) slopes[head] = block.is_first ? sum : slopes[head] + sum;
            });
            if constexpr (S::kPairwise) {
              group.for_each(
                  [&](int head, int g) { through_score(call, edges, head, grad, of[g], slopes); });
            }
          });
        });
        if (call.grad_query_att && work.end > work.begin) {
          add_projection_gradient(grad_query_att.of(work.task), in.query.at(work.row), slopes,
                                  shape);
        }
      },
      add_states(size),
      [&](const Item& item, const float* slopes) {
        if (S::kScalar)
          std::copy_n(slopes, size, call.grad_query_scalar + int64_t{item.row} * size);
        if (!call.grad_query) return;
        const float* att = (kProjectsQuery ? in.query_att : in.att).data;
        for (int head = 0; head < shape.heads; ++head) {
          store_head(call.grad_query, item.row, head, shape, [&](int c) {
            return S::kHasAtt ? slopes_at(slopes, head, c) * load(att + c)
                              : slopes_at(slopes, head, c);
          });
        }
      });
  grad_query_att.finish();
}

// Adds a block of a source's edges to the slopes of a pairwise score, and to the gradient of att.
template <class S, bool kHasAttr>
EF_INLINE void add_key_slopes(const AttentionInputs& in, const Shape& shape, const Block& block,
                              int32_t src, int head, const PerEdge& d_raws, float* slopes,
                              float* grad_att) {
  const S score{in.constant};
  const Input<Element> queries = in.query, attrs = in.attr;
  const Element* key_row = in.key.at(src);
  const auto prefetch = block.prefetcher(queries);
  for_each_strip<Edges<S, kHasAttr>::kWidest>(head, shape, [&](auto strip) {
    Vec key_sums[strip.kVectors], att_sums[strip.kVectors];
    strip.for_each_vector([&](int j, int64_t) { key_sums[j] = att_sums[j] = Vec{}; });
    block.for_each_edge([&](int64_t i) {
      prefetch(i, strip);
      strip.for_each_vector([&](int j, int64_t c) {
        const Vec d_raw = splat(d_raws[i]), query = load(queries.at(block.neighbour(i)) + c);
        const Vec key =
            kHasAttr ? load(key_row + c) + load(attrs.at(block.edge(i)) + c) : load(key_row + c);
        key_sums[j] += score.key_slope(d_raw, query, key);
        if constexpr (S::kHasAtt) att_sums[j] += score.att_slope(d_raw, query, key);
      });
    });
    strip.for_each_vector([&](int j, int64_t c) {
      write(slopes + c, block.is_first ? key_sums[j] : key_sums[j] + load(slopes + c));
      if (S::kHasAtt) add_to(grad_att + c, att_sums[j]);
    });
  });
}

// The state is the gradient of the value, followed by the slopes.
template <class S, bool kHasAttr>
void backward_by_source(const Backward& call, const Runtime& runtime) {
  const AttentionInputs& in = call.in;
  const Rows& rows = call.by_src;
  const Shape shape = call.shape;
  const int columns = shape.heads * shape.pitch, size = columns + num_slopes(shape);
  TaskSums grad_atts(call.grad_att, Tasks(rows).size(), shape);
  reduce_rows(
      rows, size, runtime,
      [&](const Work& work, float* values) {
        if (S::kHasAtt) prefetch_next_row(work, shape, in.key);
        float *slopes = values + columns, *grad_att = grad_atts.of(work.task);
        const Input<Element> grads = call.grad_out;
        for_each_block(rows, work, kBlockEdges, [&](const Block& block) {
          // Each edge's entry is a miss of its own. Fetched all at once, they would stall the
          // block.
          const auto prefetch = [&](int64_t i, auto strip) {
            block.prefetcher(grads)(i, strip);
            if (strip.first == 0) block.prefetch_entry(i, call.edge_gradients, shape.heads);
          };
          for (int head = 0; head < shape.heads; ++head) {
            PerEdge weights, d_raw;
            float d_raw_sum = 0.0f;
            block.for_each_edge([&](int64_t i) {
              const EdgeGradient& stored =
                  call.edge_gradients[int64_t{block.edge(i)} * shape.heads + head];
              weights[i] = stored.weight, d_raw[i] = stored.d_raw;
              d_raw_sum += stored.d_raw;
            });
            sum_over_edges<kStrip>(block, head, shape, values, prefetch, [&](int64_t i, int64_t c) {
              return load(grads.at(block.neighbour(i)) + c) * weights[i];
            });
            if constexpr (S::kPairwise) {
              add_key_slopes<S, kHasAttr>(in, shape, block, work.row, head, d_raw, slopes,
                                          grad_att);
            } else {
              slopes[head] = block.is_first ? d_raw_sum : slopes[head] + d_raw_sum;
            }
          }
        });
        if (kProjectsQuery && work.end > work.begin) {
          add_projection_gradient(grad_att, in.key.at(work.row), slopes, shape);
        }
      },
      add_states(size),
      [&](const Item& item, const float* values) {
        const float* slopes = values + columns;
        for (int head = 0; head < shape.heads; ++head) {
          store_head(call.grad_value, item.row, head, shape, [&](int c) {
            if (!S::kKeyIsValue) return load(values + c);
            return load(values + c) + slopes_at(slopes, head, c) * load(in.att.data + c);
          });
        }
        if (S::kScalar) {
          std::copy_n(slopes, shape.heads, call.grad_key_scalar + int64_t{item.row} * shape.heads);
        } else if (!S::kKeyIsValue) {
          store_row(call.grad_key, item.row, shape, [&](int c) { return load(slopes + c); });
        }
      });
  grad_atts.finish();
}

}  // namespace
}  // namespace edgefuse
