// What a message is multiplied by: its edge's weight and its nodes' scales.
#pragma once

#include "cuda/columns.cuh"
#include "cuda/walk.cuh"

namespace edgefuse {
namespace {

__device__ float node_scale(const float* scales, int node, bool wanted = true) {
  return head_scalar(scales, node, 1, 0, wanted, 1.0f);
}

__device__ float edge_weight(const Messages& messages, const Shape& shape, const Lane& lane,
                             int edge, bool wanted) {
  return head_scalar(messages.weight, edge, shape.heads, lane.head,
                     wanted && lane.head < shape.heads, 1.0f);
}

// What each edge of a batch is multiplied by: its weight, and the scale of its neighbour.
template <int kSize, bool kShared>
struct Factors {
  using Owned = OwnedEdges<kSize, kShared>;
  float weight[Owned::kOwn], scale[Owned::kOwn];

  __device__ void load(const EdgeBatch<kSize>& batch, const Messages& messages, const float* scales,
                       const Shape& shape, const Lane& lane) {
    const Owned owned(batch);
    EF_UNROLL
    for (int k = 0; k < Owned::kOwn; ++k) {
      weight[k] = edge_weight(messages, shape, lane, owned.edge[k], owned.has(k));
      scale[k] = node_scale(scales, owned.neighbour[k], owned.has(k));
    }
  }
  __device__ float operator[](int i) const {
    float own[Owned::kOwn];
    EF_UNROLL
    for (int k = 0; k < Owned::kOwn; ++k) own[k] = weight[k] * scale[k];
    return Owned::broadcast(own, i);
  }
};

// `Factors` for weights or scales but not both, in fewer registers and instructions.
template <class Batch>
struct OneFactor {
  using Ids = typename Batch::Ids;
  float held[Ids::kEach];

  __device__ void load(const Batch& batch, const Messages& messages, const float* scales,
                       const Shape&, const Lane&) {
    const float* table = messages.weight ? messages.weight : scales;
    EF_UNROLL
    for (int k = 0; k < Ids::kEach; ++k) {
      const int index = messages.weight ? batch.held.edge[k] : batch.held.neighbour[k];
      held[k] = index != kNone ? __ldg(table + static_cast<unsigned>(index)) : 0.0f;
    }
  }
  __device__ float operator[](int i) const { return Ids::broadcast(held, i); }
};

}  // namespace
}  // namespace edgefuse
