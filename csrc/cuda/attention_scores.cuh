// What the attention passes share: a lane's view of its head, and the edge scores (an SDDMM). The
// backward pass recomputes each score with these same functions, and so gets the same bits.
#pragma once

#include "cuda/walk.cuh"
#include "cuda/words.cuh"

namespace edgefuse {

enum class Form {
  kUsual,    // the lanes of a quad divide each batch: see `OwnedEdges`
  kNarrow,   // heads narrower than a quad, and slopes that `gatv2_part` does not take
  kGeneral,  // also attr, and heads wider than a warp
};

template <Form kForm>
EF_INLINE constexpr Tuning tuning_of(Tuning usual) {
  return kForm == Form::kUsual ? usual : kForm == Form::kNarrow ? kNarrowTuning : kGeneralTuning;
}

// The rows of an edge's source, with the edge's own row added.
template <Form kForm>
struct Source {
  static constexpr bool kHasAttr = kForm == Form::kGeneral && Score::kPairwise;
  Row key_row, value_row, attr_row;

  Source() = default;
  __device__ Source(const AttentionInputs& in, const Columns& cols, int node, int edge) {
    value_row = cols.load(in.value, node, node != kNone);
    key_row = kGathersKey ? cols.load(in.key, node, node != kNone) : value_row;
    load_attr(in, cols, edge);
  }
  __device__ void load_attr(const AttentionInputs& in, const Columns& cols, int edge) {
    if constexpr (kHasAttr) attr_row = cols.load(in.attr, edge, edge != kNone && in.attr);
  }

  __device__ float key(int c) const { return kHasAttr ? key_row[c] + attr_row[c] : key_row[c]; }
  __device__ float value(int c) const {
    return kHasAttr && !Score::kKeyIsValue ? value_row[c] + attr_row[c] : value_row[c];
  }
};

// GATv2 compares halves in pairs, as they were loaded. In fp32 that would gain nothing.
template <Form kForm>
constexpr bool kScoresPacked = kIsGatV2 && kHalf && kForm == Form::kUsual;

// leaky_relu(q + k) = (1 - slope) * max(k, -q) + slope * k + q. The maximum is exact in any format,
// the second sum is the same for all edges of a source, and a softmax ignores the third. The slope
// must be between 0 and 1, or the two sums of an infinite key would make a NaN.
template <bool kBySource>
__device__ __forceinline__ float gatv2_part(const Row& query, const Row& key, const Floats& att,
                                            float slope) {
  float of_larger = 0.0f, of_key = 0.0f;
  EF_UNROLL
  for (int c = 0; c < kLaneValues; ++c) {
    // Each pass negates its own end, once for all edges.
    const uint32_t q = query.words[c / kWordValues], k = key.words[c / kWordValues];
    const float larger = kBySource ? -Word{extreme_of<Reduce::kMin>(negated(k), q)}[c % kWordValues]
                                   : Word{extreme_of<Reduce::kMax>(k, negated(q))}[c % kWordValues];
    of_larger = fmaf(att[c], larger, of_larger), of_key = fmaf(att[c], key[c], of_key);
  }
  return fmaf(1.0f - slope, of_larger, __fmul_rn(slope, of_key));
}

// The forward pass's partial result.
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

// The parts of a score that come with the edge.
struct EdgeTerms {
  float edge_score;
  float bias;
};

// A head wider than a warp is split into strips, each with its own group. Every one of them then
// reads the whole head to get the scores, in the same order, so that all agree to the last bit.
template <Form kForm, class S = Score>
struct Head {
  const AttentionInputs& in;
  const Shape& shape;
  const Layout& layout;
  const Lane& lane;
  const Columns cols;
  const S score;
  const Floats att;

  __device__ Head(const AttentionInputs& in, const Shape& shape, const Layout& layout,
                  const Lane& lane)
      : in(in),
        shape(shape),
        layout(layout),
        lane(lane),
        cols(shape, layout, lane, lane.strip),
        score{in.constant},
        att(cols.load_floats(in.att, 0, S::kHasAtt)) {}

  __device__ bool exists() const { return lane.head < shape.heads; }
  template <class T>
  __device__ T& entry(T* array, int row) const {
    return *head_entry(array, row, shape.heads, lane.head);
  }
  __device__ float scalar(const float* array, int row) const {
    return head_scalar(array, row, shape.heads, lane.head, row != kNone && exists());
  }
  __device__ Row query_of(const Columns& at, int dst) const {
    return at.load(in.query, dst, S::kPairwise && dst != kNone);
  }

  // The query's part of the raw score, where that is a sum of two parts.
  __device__ float query_part(int dst) const {
    if constexpr (S::kScalar) return scalar(in.query_scalar, dst);
    return kProjectsQuery ? row_dot(in.query, dst, in.query_att, 0) : 0.0f;
  }

  __device__ EdgeTerms edge_terms(int edge) const {
    return {S::kPairwise ? 0.0f : scalar(in.edge_score, edge), scalar(in.bias, edge)};
  }

  // Completes `raw`, and returns the score; -infinity where there is no edge.
  __device__ float finish(float& raw, float query_part, const EdgeTerms& terms, bool has) const {
    if constexpr (!S::kPairwise) raw = raw + query_part + terms.edge_score;
    return has ? finish_score(score, raw, terms.bias) : -INFINITY;
  }

  // This lane's partial sum of an edge's raw score. The ids are needed only for a wide head.
  template <bool kBySource>
  __device__ float score_part(const Row& query, const Source<kForm>& source, int dst, int src,
                              int edge) const {
    if constexpr (kScoresPacked<kForm>)
      return gatv2_part<kBySource>(query, source.key_row, att, in.constant);
    const auto part = [&](const Row& query, const Source<kForm>& source, const Floats& att) {
      float sum = 0.0f;
      if constexpr (!S::kScalar) {
        EF_UNROLL
        for (int c = 0; c < kLaneValues; ++c) sum += score.term(query[c], source.key(c), att[c]);
      }
      return sum;
    };
    if (!is_wide()) return part(query, source, att);
    return over_strips([&](const Columns& at) {
      return part(query_of(at, dst), Source<kForm>(in, at, src, edge),
                  at.load_floats(in.att, 0, S::kHasAtt));
    });
  }

  // This lane's part of the gradient of an edge's weight.
  __device__ float weight_part(const Input<Element>& grad_out, const Row& grad,
                               const Source<kForm>& source, int dst, int src, int edge) const {
    const auto part = [](const Row& grad, const Source<kForm>& source) {
      float sum = 0.0f;
      EF_UNROLL
      for (int c = 0; c < kLaneValues; ++c) sum += grad[c] * source.value(c);
      return sum;
    };
    if (!is_wide()) return part(grad, source);
    return over_strips([&](const Columns& at) {
      return part(at.load(grad_out, dst, dst != kNone), Source<kForm>(in, at, src, edge));
    });
  }

  template <class A, class B>
  __device__ float row_dot(const Input<A>& a, int row, const Input<B>& b, int b_row) const {
    const auto part = [&](const Columns& at) {
      const auto x = at.load(a, row, row != kNone && a);
      const auto y = at.load(b, b_row, row != kNone && b);
      float sum = 0.0f;
      EF_UNROLL
      for (int c = 0; c < kLaneValues; ++c) sum += x[c] * y[c];
      return sum;
    };
    return total(is_wide() ? over_strips(part) : part(cols));
  }

  __device__ float total(float part) const {
    float sum[1] = {part};
    sum_over_head(sum, layout);
    return sum[0];
  }

 private:
  __device__ bool is_wide() const { return kForm == Form::kGeneral && layout.strips_per_head > 1; }

  template <class Part>
  __device__ float over_strips(Part part) const {
    float sum = 0.0f;
#pragma unroll 1
    for (int strip = 0; strip < layout.strips_per_head; ++strip) {
      sum += part(Columns(shape, layout, lane, strip));
    }
    return sum;
  }
};

}  // namespace edgefuse
