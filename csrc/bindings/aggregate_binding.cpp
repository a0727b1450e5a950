#include "generated/operators.h"

namespace edgefuse {
namespace {

// Heads are one wide head, which needs less padding, unless they have weights of their own.
bool joins_heads(const Optional& weight) { return !weight || weight->dim() == 1; }

template <class Call>
Messages messages_of(Inputs& in, const Call& call, const Optional& x, const Optional& weight) {
  return {in.rows(x),
          in.rows(call.attr),
          in.dense(weight),
          address<float>(call.src_scale),
          address<float>(call.dst_scale),
          call.relu};
}

void launch(const AggregateCall& call) {
  const Rows rows = rows_of(call.by_dst);
  if (rows.num_rows == 0) return;
  Inputs in(call.x, call.stream, joins_heads(call.weight));
  launch(Aggregate{rows, in.shape, messages_of(in, call, call.x, call.weight),
                   static_cast<Reduce>(call.reduction), in.dense(call.own_offset),
                   static_cast<Element*>(call.out), static_cast<int32_t*>(call.argmax),
                   windows_of(call.by_dst)},
         call.x, call.stream);
}

void launch(const AggregateBackwardCall& call) {
  const Rows rows = rows_of(call.by_src);
  if (rows.num_rows == 0) return;
  Inputs in(call.grad, call.stream, joins_heads(call.weight));
  launch(
      AggregateBackward{rows, in.shape, messages_of(in, call, call.x, call.weight),
                        in.rows(call.grad), in.rows<int32_t>(call.argmax),
                        static_cast<Element*>(call.grad_x), static_cast<Element*>(call.grad_attr)},
      call.grad, call.stream);
}

void launch(const EdgeDotCall& call) {
  const Rows rows = rows_of(call.by_dst);
  if (rows.num_rows == 0) return;
  Inputs in(call.x_src, call.stream);
  launch(EdgeDot{rows, in.shape, messages_of(in, call, call.x_src, {}), in.rows(call.x_dst),
                 in.rows<int32_t>(call.argmax), static_cast<float*>(call.dots)},
         call.x_src, call.stream);
}

void launch(const EdgeSumCall& call) {
  Rows rows = rows_of(call.by_dst);
  if (rows.num_rows == 0) return;
  rows.neighbours = rows.edges;  // the row that an edge gathers is its own
  Inputs in(call.values, call.stream);
  launch(Aggregate{rows, in.shape, Messages{in.rows(call.values)}, Reduce::kSum, nullptr,
                   static_cast<Element*>(call.out), nullptr},
         call.values, call.stream);
}

// On the CPU, `result` holds fp32 zeros to add to. On a GPU, it is the gradient to write.
void scatter_to_argmax(Tensor edge_index, int64_t dst_axis, int64_t num_loops, Tensor grad_out,
                       Tensor argmax, Optional weight, int64_t most_shared_blocks, Tensor result,
                       int64_t stream) {
  Inputs in(grad_out, stream);
  launch(ScatterToArgmax{.by_dst = edges_of(edge_index, dst_axis, num_loops),
                         .num_src = result.size(0),
                         .num_dst = grad_out.size(0),
                         .width = in.shape.heads * in.shape.width,
                         .grad_out = in.dense<Element>(grad_out),
                         .argmax = in.dense<int32_t>(argmax),
                         .sums = result.is_cuda() ? nullptr : pointer<float>(result),
                         .weight = in.dense(weight),
                         .most_shared_blocks = static_cast<int32_t>(most_shared_blocks),
                         .grad_x = result.is_cuda() ? pointer<Element>(result) : nullptr},
         result, stream);
}

EDGEFUSE_EXPORT(scatter_to_argmax)

}  // namespace
}  // namespace edgefuse
