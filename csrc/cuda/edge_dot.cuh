// SDDMM: the dot product of each edge's message with its destination's row.
#pragma once

#include "common/scores.h"
#include "cuda/factors.cuh"
#include "cuda/reduction.cuh"

namespace edgefuse {
namespace {

template <bool kGeneral>
constexpr Tuning kDotTuning = kGeneral ? kGeneralTuning : kEdgeDotTuning;

// The grid has no strips within a head: a lane loops over them.
template <bool kGeneral>
__global__ EF_TUNED(kDotTuning<kGeneral>) void edge_dot(EdgeDot call, Layout layout,
                                                        int strips_per_head) {
  constexpr int kBatch = kDotTuning<kGeneral>.batch;
  using Owned = OwnedEdges<kBatch, !kGeneral>;
  const Messages& messages = call.messages;
  EF_WALK(kDotTuning<kGeneral>) walk(call.by_dst, layout, true);
  const Lane& lane = walk.lane;
  const bool writes = Owned::writes(lane) && lane.head < call.shape.heads;

  while (walk.next_item()) {
    const int dst = lane.item.row;
    const float dst_scale = node_scale(messages.dst_scale, dst, lane.has_row());
    struct Strip {
      Row x_dst, x[kBatch], attr[kBatch];
      Argmax argmax;
    } rows;
    const auto load_strip = [&](const EdgeBatch<kBatch>& batch, int strip) {
      const Owned owned(batch);
      const Columns cols(call.shape, layout, lane, strip);
      rows.x_dst = cols.load(call.x_dst, dst, batch.has(0));
      rows.argmax = cols.load(call.argmax, dst, kGeneral && batch.has(0) && call.argmax);
      EF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        rows.x[i] = cols.load(messages.x, batch.neighbour[i], batch.has(i));
        rows.attr[i] =
            cols.load(messages.attr, owned.edge_of(i), kGeneral && batch.has(i) && messages.attr);
      }
    };
    const auto load = [&](const EdgeBatch<kBatch>& batch) { load_strip(batch, 0); };
    walk.for_each_batch(load, [&](const EdgeBatch<kBatch>& batch) {
      const Owned owned(batch);
      float parts[kBatch] = {};
      for (int strip = 0; strip < strips_per_head; ++strip) {
        if (strip > 0) load_strip(batch, strip);
        EF_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          EF_UNROLL
          for (int c = 0; c < kLaneValues; ++c) {
            float value = rows.x[i][c];
            if constexpr (kGeneral) {
              value += rows.attr[i][c];
              if (messages.relu) value = relu(value);
              if (call.argmax && rows.argmax[c] != owned.edge[i]) continue;
            }
            parts[i] += value * rows.x_dst[c];
          }
        }
      }
      float dots[Owned::kOwn];
      Owned::reduce_scatter(parts, dots);
      Owned::finish_sums(dots, layout);
      EF_UNROLL
      for (int k = 0; k < Owned::kOwn; ++k) {
        if (!writes || !owned.has(k)) continue;
        call.out[int64_t{owned.edge[k]} * call.shape.heads + lane.head] =
            dots[k] * dst_scale * node_scale(messages.src_scale, owned.neighbour[k]);
      }
    });
  }
}

}  // namespace
}  // namespace edgefuse
