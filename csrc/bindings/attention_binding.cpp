#include "common/scores.h"
#include "generated/operators.h"

namespace edgefuse {
namespace {

// Query and key are rows of features or one float a head; the other pair of members stays null.
template <class T>
T as_rows(const T& operand) {
  return Score::kScalar ? T{} : operand;
}
template <class T>
T as_scalars(const T& operand) {
  return Score::kScalar ? operand : T{};
}

template <class Call>
AttentionInputs inputs_of(Inputs& in, const Call& call) {
  const Input<Element> values = in.rows(call.value);
  return {.query = in.rows(as_rows(call.query)),
          .key = Score::kKeyIsValue ? values : in.rows(as_rows(call.key)),
          .value = values,
          .query_scalar = in.dense(as_scalars(call.query)),
          .key_scalar = in.dense(as_scalars(call.key)),
          .att = in.parameter(call.att),
          .query_att = in.parameter(call.query_att),
          .attr = in.rows(call.attr),
          .edge_score = in.dense(call.edge_score),
          .bias = in.dense(call.bias),
          .dropout = dropout_of(call.seed, call.dropout),
          .constant = static_cast<float>(call.constant)};
}

void launch(const AttentionCall& call) {
  Inputs in(call.value, call.stream);
  launch(Attention{rows_of(call.by_dst), in.shape, inputs_of(in, call),
                   static_cast<Element*>(call.out), static_cast<SoftmaxStats*>(call.stats),
                   static_cast<float*>(call.scores), windows_of(call.by_dst)},
         call.value, call.stream);
}

void launch(const AttentionBackwardCall& call) {
  Inputs in(call.value, call.stream);
  // The kernels write the gradient of every node input and parameter, wanted or not.
  const auto place = [&in](void* result, const Optional& input) {
    return result || !input ? result : in.scratch_like(*input);
  };
  void* const grad_value = place(call.grad_value, call.value);
  void* const grad_query = call.joined ? grad_value : place(call.grad_query, call.query);
  void* const grad_key = place(call.grad_key, call.key);
  launch(AttentionBackward{.by_dst = rows_of(call.by_dst),
                           .by_src = rows_of(call.by_src),
                           .shape = in.shape,
                           .in = inputs_of(in, call),
                           .out = in.rows(call.out),
                           .grad_out = in.rows(call.grad_out),
                           .stats = in.dense<SoftmaxStats>(call.stats),
                           .grad_scores = in.dense(call.grad_scores),
                           .source_positions = address<int32_t>(call.source_positions),
                           .grad_query = static_cast<Element*>(as_rows(grad_query)),
                           .grad_key = static_cast<Element*>(as_rows(grad_key)),
                           .grad_value = static_cast<Element*>(grad_value),
                           .grad_query_scalar = static_cast<float*>(as_scalars(grad_query)),
                           .grad_key_scalar = static_cast<float*>(as_scalars(grad_key)),
                           .grad_att = static_cast<float*>(place(call.grad_att, call.att)),
                           .grad_query_att =
                               static_cast<float*>(place(call.grad_query_att, call.query_att)),
                           .grad_attr = static_cast<Element*>(call.grad_attr),
                           .grad_edge_score = static_cast<float*>(call.grad_edge_score),
                           .grad_bias = static_cast<float*>(call.grad_bias),
                           .dst_windows = windows_of(call.by_dst),
                           .src_windows = windows_of(call.by_src)},
         call.value, call.stream);
}

}  // namespace
}  // namespace edgefuse
