// From PyTorch's tensors to the plain structs of common/calls.h, through the stable ABI alone.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <atomic>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "common/calls.h"
#include "generated/plan.h"

// Registers a function as an operator of this unit, with the schema that its signature implies.
// The middle step expands EDGEFUSE_LIBRARY, the namespace that the build gives to the unit.
#define EDGEFUSE_EXPORT(function) EDGEFUSE_EXPORT_IN(EDGEFUSE_LIBRARY, function)
#define EDGEFUSE_EXPORT_IN(name, function)                                                      \
  STABLE_TORCH_LIBRARY_FRAGMENT(name, m) { m.def((#function + schema_of(&function)).c_str()); } \
  STABLE_TORCH_LIBRARY_IMPL(name, CompositeExplicitAutograd, m) {                               \
    m.impl(#function, TORCH_BOX(&function));                                                    \
  }

namespace edgefuse {

using torch::stable::Tensor;
using Optional = std::optional<Tensor>;
using Tensors = std::vector<Tensor>;
using Integers = std::vector<int64_t>;

template <class T>
std::string type_name(const T*) {
  if (std::is_same_v<T, Tensor>) return "Tensor";
  if (std::is_same_v<T, Optional>) return "Tensor?";
  if (std::is_same_v<T, Tensors>) return "Tensor[]";
  if (std::is_same_v<T, Integers>) return "int[]";
  if (std::is_same_v<T, int64_t>) return "int";
  return std::is_same_v<T, double> ? "float" : std::is_same_v<T, bool> ? "bool" : "()";
}

template <class... T>
std::string type_name(const std::tuple<T...>*) {
  std::string names;
  int place = 0;
  ((names += ", " + type_name(static_cast<T*>(nullptr)) + " a" + std::to_string(place++)), ...);
  return "(" + names.substr(2) + ")";
}

template <class Result, class... Arguments>
std::string schema_of(Result (*)(Arguments...)) {
  return type_name(static_cast<std::tuple<Arguments...>*>(nullptr)) + " -> " +
         type_name(static_cast<Result*>(nullptr));
}

template <class T>
T* pointer(const Tensor& tensor) {
  return static_cast<T*>(tensor.data_ptr());
}

template <class T>
T* pointer(const Optional& tensor) {
  return tensor ? pointer<T>(*tensor) : nullptr;
}

inline int32_t size(const Tensor& tensor, int64_t dim) {
  return static_cast<int32_t>(tensor.size(dim));
}

template <class T>
const T* address(int64_t number) {
  return reinterpret_cast<const T*>(number);
}

inline const Plan& plan_at(int64_t plan) { return *address<Plan>(plan); }

inline Rows rows_of(int64_t address) {
  const Plan& plan = plan_at(address);
  const auto narrow = [](int64_t count) { return static_cast<int32_t>(count); };
  return {.items = static_cast<Item*>(plan.items),
          .offsets = static_cast<int32_t*>(plan.offsets),
          .neighbours = static_cast<int32_t*>(plan.neighbours),
          .edges = static_cast<int32_t*>(plan.edges),
          .num_rows = narrow(plan.num_rows),
          .num_edges = narrow(plan.num_edges),
          .chunk = narrow(plan.chunk),
          .num_items = plan.num_items,
          .spans = static_cast<int32_t*>(plan.spans),
          .num_spans = narrow(plan.num_spans),
          .launch = {narrow(plan.strip_bytes), narrow(plan.blocks_per_sm), narrow(plan.rounds)}};
}

inline Windows windows_of(int64_t address) {
  const Plan& plan = plan_at(address);
  return {.pieces = static_cast<Piece*>(plan.pieces),
          .rows = static_cast<int32_t*>(plan.window_rows),
          .sources = static_cast<int32_t*>(plan.tile_sources),
          .bitmaps = static_cast<uint64_t*>(plan.tile_bitmaps),
          .num_pieces = static_cast<int32_t>(plan.num_pieces),
          .num_slots = static_cast<int32_t>(plan.num_split_pieces),
          .team_shift = static_cast<int32_t>(plan.team_shift)};
}

inline Dropout dropout_of(const Optional& seed, double probability) {
  const float kept_scale = probability < 1 ? 1 / (1 - probability) : 0;
  return {pointer<int64_t>(seed), static_cast<uint32_t>(probability * (1 << 24)), kept_scale};
}

// `edge_index` is contiguous int32; its row `row_axis` holds the nodes that become rows.
inline EdgeList edges_of(const Tensor& edge_index, int64_t row_axis, int64_t num_loops) {
  const int32_t* ids = pointer<int32_t>(edge_index);
  const int32_t count = size(edge_index, 1);
  return {ids + row_axis * count, ids + (1 - row_axis) * count, count,
          static_cast<int32_t>(num_loops)};
}

// The stable ABI loses an error's type and message. native/loader.py restores them from these
// words.
[[noreturn]] inline void out_of_memory(const Tensor& neighbour) {
  throw std::runtime_error(neighbour.is_cuda() ? "CUDA out of memory." : "CPU out of memory.");
}

using torch::headeronly::ScalarType;

// Through the dispatcher, so that deterministic mode fills it with NaN.
inline Tensor empty_beside(const Tensor& neighbour, const int64_t* sizes, size_t dims,
                           ScalarType dtype) {
  try {
    return torch::stable::new_empty(neighbour, {sizes, dims}, dtype);
  } catch (const std::runtime_error&) {
    out_of_memory(neighbour);
  }
}

inline Tensor empty_beside(const Tensor& neighbour, int64_t count, ScalarType dtype) {
  return empty_beside(neighbour, &count, 1, dtype);
}

// Threads take tasks as they become free, because rows differ widely in length.
inline void run_tasks(int64_t count, const std::function<void(int64_t)>& task) {
  std::atomic<int64_t> next{0};
  torch::stable::parallel_for(0, count, 1, [&](int64_t, int64_t) {
    for (int64_t index = next++; index < count; index = next++) task(index);
  });
}

// Runs a kernel on the device of `anchor`.
template <class Call>
void launch(const Call& call, const Tensor& anchor, int64_t stream) {
  const auto allocate = [&anchor](int64_t bytes) {
    auto owner = std::make_shared<Tensor>(empty_beside(anchor, bytes, ScalarType::Byte));
    return std::shared_ptr<void>(owner, owner->data_ptr());
  };
  const int32_t device = anchor.get_device_index();
  std::optional<torch::stable::accelerator::DeviceGuard> guard;
  if (anchor.is_cuda()) guard.emplace(device);
  run(call, Runtime{allocate, run_tasks, device, reinterpret_cast<void*>(stream)});
}

}  // namespace edgefuse
