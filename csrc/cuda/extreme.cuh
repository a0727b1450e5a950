// Min and max of rows with no factor, which need not be unpacked; and the fallback for a NaN.
#pragma once

#include "cuda/factors.cuh"
#include "cuda/reduction.cuh"
#include "cuda/words.cuh"

namespace edgefuse {
namespace {

// The fallback for the few items that hold a NaN: min or max, an edge at a time.
template <Reduce kReduce>
__device__ Reduction<kReduce> reduce_with_nan(const Aggregate& call, const Lane& lane,
                                              const Columns& cols) {
  const Rows& rows = call.by_dst;
  Reduction<kReduce> state(rows.edges[lane.item.begin]);
#pragma unroll 1
  for (int position = lane.item.begin; position < lane.item.end; ++position) {
    const int src = rows.neighbours[position], edge = rows.edges[position];
    const Row x = cols.load(call.messages.x, src, true);
    const float factor = edge_weight(call.messages, call.shape, lane, edge, true) *
                         node_scale(call.messages.src_scale, src);
    EF_UNROLL
    for (int c = 0; c < kLaneValues; ++c) state.add(c, x[c] * factor, edge);
  }
  return state;
}

// The running min or max of an item's rows as they were loaded, with the place in the item that
// gave each. A place is as wide as a value, so halves are taken in pairs.
template <Reduce kReduce>
class PackedExtremes {
 public:
  static constexpr int64_t kMostEdges = int64_t{1} << 8 * sizeof(Element);

  __device__ static Row start() {
    Row row;
    EF_UNROLL
    for (uint32_t& word : row.words) word = word_of(Extreme<kReduce>::kStart);
    return row;
  }

  __device__ void add(const Row& x, uint32_t place) {
    const uint32_t places = kHalf ? place * 0x10001 : place;
    EF_UNROLL
    for (int i = 0; i < kLaneWords; ++i) {
      const uint32_t word = x.words[i], best = best_.words[i];
      places_[i] = kReduce == Reduce::kMax ? where_exceeds(word, best, places, places_[i])
                                           : where_exceeds(best, word, places, places_[i]);
      best_.words[i] = extreme_of<kReduce>(best, word);
    }
  }

  // A NaN reaches the result, but has no argmax.
  __device__ Reduction<kReduce> finish(const Rows& rows, const Lane& lane) const {
    Reduction<kReduce> result;
    const int32_t* const edges = rows.edges + lane.item.begin;
    EF_UNROLL
    for (int c = 0; c < kLaneValues; ++c) {
      const uint32_t places = places_[c / kWordValues];
      const uint32_t place = kHalf ? (c % 2 ? places >> 16 : places & 0xffff) : places;
      result.best[c] = best_[c];
      if (lane.length() > 0) result.argmax[c] = __ldg(strided(edges, place, sizeof(int32_t)));
    }
    return result;
  }

 private:
  Row best_ = start();
  uint32_t places_[kLaneWords] = {};
};

template <bool kWideGroups>
constexpr Tuning kPlainExtreme =
    kWideGroups ? kPlainExtremeTuning.for_wide_groups() : kPlainExtremeTuning;

template <Reduce kReduce, bool kWideGroups>
__global__ EF_TUNED(kPlainExtreme<kWideGroups>) void plain_extreme(Aggregate call, Layout layout,
                                                                   MergeSpace space) {
  constexpr Tuning kTuning = kPlainExtreme<kWideGroups>;
  using RowWalk = EF_WALK(kTuning);
  using Batch = typename RowWalk::Batch;
  RowWalk walk(call.by_dst, layout, true);  // which brings the edges' ids into L1 for `finish`
  const Lane& lane = walk.lane;
  const Columns cols(call.shape, layout, lane, lane.strip);

  // EVOLVE-BLOCK-START plain-extreme for extreme
  while (walk.next_item()) {
    const float scale = node_scale(call.messages.dst_scale, lane.item.row, lane.has_row());
    PackedExtremes<kReduce> extremes;
    // Past the item's end these hold the start or an earlier row, and neither can win.
    Row x[kTuning.batch];
    EF_UNROLL
    for (Row& each : x) each = extremes.start();
    const auto load = [&](const Batch& batch) {
      EF_UNROLL
      for (int i = 0; i < kTuning.batch; ++i) {
        cols.reload(x[i], call.messages.x, batch.neighbour[i], batch.has(i));
      }
    };
    walk.for_each_batch(load, [&](const Batch& batch) {
      EF_UNROLL
      for (int i = 0; i < kTuning.batch; ++i) extremes.add(x[i], batch.first - lane.item.begin + i);
    });
    Reduction<kReduce> state = extremes.finish(call.by_dst, lane);
    bool has_nan = false;
    EF_UNROLL
    for (const float best : state.best.values) has_nan |= best != best;
    if (__builtin_expect(has_nan, false)) state = reduce_with_nan<kReduce>(call, lane, cols);
    if (merge_chunks(state, call.by_dst, lane, layout, space)) {
      write_row(call, lane, cols, state, scale);
    }
  }
  // EVOLVE-BLOCK-END
}

}  // namespace
}  // namespace edgefuse
