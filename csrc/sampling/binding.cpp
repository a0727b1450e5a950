// The operators that src/edgefuse/sampling calls. Their arguments have been checked there.
#include "bindings/tensors.h"
#include "sampling/calls.h"

namespace edgefuse {
namespace {

using namespace sampling;

// In a list, an empty tensor stands for none.
template <class T>
const T* pointer_or_null(const Tensor& tensor) {
  return tensor.numel() ? pointer<T>(tensor) : nullptr;
}

// `types` has the fields of each NodeType in turn, `ends` each relation's two node types, and
// `arrays` its four arrays. Returns the results of DrawBatch, and last its counts.
Tensors draw_batch(Integers types, Integers ends, Tensors arrays, Tensors excluded,
                   Integers fan_outs, int64_t num_hops, Integers bounds, Tensor seeds,
                   Optional seed_times, int64_t key, bool replace, bool latest, bool disjoint,
                   bool induced, int64_t stream) {
  DrawBatch call{.fan_outs = fan_outs,
                 .num_hops = num_hops,
                 .seeds = pointer<int64_t>(seeds),
                 .seed_times = pointer<int64_t>(seed_times),
                 .key = static_cast<uint64_t>(key),
                 .replace = replace,
                 .latest = latest,
                 .disjoint = disjoint,
                 .induced = induced,
                 .bounds = bounds};
  for (size_t i = 0; i < types.size(); i += 3) {
    call.types.push_back({types[i], types[i + 1], types[i + 2]});
  }
  for (size_t i = 0; i < excluded.size(); ++i) {
    const Tensor* own = &arrays[4 * i];
    call.relations.push_back(
        {static_cast<int32_t>(ends[2 * i]), static_cast<int32_t>(ends[2 * i + 1]),
         pointer<int32_t>(own[0]), pointer<Entry>(own[1]), pointer_or_null<int64_t>(own[2]),
         pointer_or_null<uint64_t>(own[3]), pointer<int64_t>(excluded[i]), excluded[i].numel()});
  }
  const Tensor counts = empty_beside(seeds, call.num_counts(), ScalarType::Long);
  Tensors results(call.types.size() + call.relations.size() + 1, counts), replaced;
  call.counts = pointer<int64_t>(counts);
  call.allocate_result = [&](int64_t index, int64_t rows, int64_t columns) {
    const int64_t sizes[] = {rows, columns};
    replaced.push_back(results[index]);
    results[index] = empty_beside(seeds, sizes, 2, ScalarType::Int);
    return pointer<int32_t>(results[index]);
  };
  launch(call, seeds, stream);
  return results;
}

// For the first `num_edges` of an int64 `edge_index` with contiguous rows. Fills in the arrays of
// the plan at `address`, whose sizes are set. Returns the int32 ids, the items and the other
// arrays.
std::tuple<Tensor, Tensor, Tensor> plan_sorted(Tensor edge_index, int64_t address, Tensor state,
                                               int64_t stream) {
  Plan& plan = *reinterpret_cast<Plan*>(address);
  plan.num_items = Rows::max_items(plan.num_rows, plan.num_edges, plan.chunk);
  const auto aligned = [](int64_t count) { return (count / 128 + 1) * 128; };
  const int64_t by_row = aligned(plan.num_rows), by_edge = aligned(plan.num_edges);
  const int64_t sizes[] = {2, plan.num_edges};
  const Tensor ids = empty_beside(edge_index, sizes, 2, ScalarType::Int);
  const Tensor items = empty_beside(edge_index, 4 * plan.num_items, ScalarType::Int);
  const Tensor memory = empty_beside(edge_index, 3 * by_row + 2 * by_edge, ScalarType::Int);
  int32_t* const start = pointer<int32_t>(memory);
  const DegreeScales scales{pointer<float>(memory) + by_row, pointer<float>(memory) + 2 * by_row};
  plan.items = items.data_ptr(), plan.offsets = start;
  plan.inverse_degree = scales.inverse, plan.inverse_sqrt_degree = scales.inverse_sqrt;
  plan.neighbours = start + 3 * by_row, plan.edges = start + 3 * by_row + by_edge;
  plan.device = edge_index.get_device_index();

  const int64_t* sources = pointer<int64_t>(edge_index);
  launch(PlanSorted{sources, sources + edge_index.stride(0), plan.num_columns,
                    pointer<int32_t>(ids), rows_of(address), scales, pointer<uint32_t>(state)},
         edge_index, stream);
  return {ids, items, memory};
}

// Each row of `rows` is contiguous, and so are the other tensors.
void gather_rows(Tensor rows, Optional cached, Optional places, Tensor ids, Tensor out,
                 int64_t stream) {
  if (out.numel() == 0) return;
  const int64_t bytes = out.element_size();
  launch(GatherRows{pointer<char>(rows), out.numel() / ids.numel() * bytes, rows.stride(0) * bytes,
                    pointer<char>(cached), pointer<int32_t>(places), pointer<int64_t>(ids),
                    ids.numel(), pointer<char>(out), !rows.is_cuda()},
         out, stream);
}

// `anchor` names the device.
bool lock_pages(int64_t start, int64_t bytes, Tensor anchor) {
  bool is_done = false;
  launch(LockPages{reinterpret_cast<void*>(start), bytes, &is_done}, anchor, 0);
  return is_done;
}

EDGEFUSE_EXPORT(draw_batch)
EDGEFUSE_EXPORT(plan_sorted)
EDGEFUSE_EXPORT(gather_rows)
EDGEFUSE_EXPORT(lock_pages)

}  // namespace
}  // namespace edgefuse
