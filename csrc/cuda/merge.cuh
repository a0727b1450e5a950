// A single-pass, deterministic reduction of a hub's chunks, as in split-K with a last-arrival
// fix-up. Each chunk stores its partial result and increments a counter; the last to arrive merges
// them all in the plan's order. Hubs start first, so their merges overlap the short rows.
#pragma once

#include "cuda/lanes.cuh"

namespace edgefuse {

struct MergeSpace {
  uint4* partials;
  unsigned* arrivals;
};

// Says whether this group is the last of `count` to arrive. The counter then wraps to zero.
__device__ __forceinline__ bool arrives_last(unsigned* counter, int count, const Lane& lane,
                                             const Layout& layout) {
  const int lanes = 1 << layout.group_shift;
  const unsigned group = (kFullMask >> (kWarpLanes - lanes))
                         << (threadIdx.x % kWarpLanes - lane.in_group);
  __syncwarp(group);
  unsigned earlier = 0;
  if (lane.in_group == 0) {
    // Release without acquire. An acquire would only invalidate L1, for every warp of the SM. The
    // partial results are read from L2, by loads that depend on this result.
    asm volatile("atom.release.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(__cvta_generic_to_global(counter)), "r"(count - 1)
                 : "memory");
  }
  __syncwarp(group);
  return __shfl_sync(group, earlier, 0, lanes) == count - 1;
}

// Stores `state` in its own slot. Says whether this group was the last of `all_slots()` to do so,
// and then `state` is the merge of them all.
template <class State, class AllSlots>
__device__ __forceinline__ bool merge_slots(State& state, int own_slot, AllSlots all_slots,
                                            const Lane& lane, const Layout& layout,
                                            const MergeSpace& space) {
  constexpr int kWords = ceil_div(sizeof(State), sizeof(uint4));
  constexpr int kAhead = kWords > 2 ? 2 : 4;
  const auto group_of = [&](int slot) {
    return (int64_t{slot} * gridDim.z + blockIdx.z) * gridDim.y + blockIdx.y;
  };
  const auto address = [&](int slot, int word) {
    return space.partials + ((group_of(slot) * kWords + word) << layout.group_shift) +
           lane.in_group;
  };
  const auto fetch = [&](int slot) {
    uint4 words[kWords];
    EF_UNROLL
    for (int word = 0; word < kWords; ++word) words[word] = __ldcg(address(slot, word));
    State fetched;
    memcpy(&fetched, words, sizeof(State));
    return fetched;
  };

  uint4 words[kWords] = {};
  memcpy(words, &state, sizeof(State));
  EF_UNROLL
  for (int word = 0; word < kWords; ++word) __stcg(address(own_slot, word), words[word]);
  const Slots slots = all_slots();
  if (!arrives_last(space.arrivals + group_of(slots.first), slots.count, lane, layout))
    return false;

  state = fetch(slots.first);
#pragma unroll 1
  for (int next = 1; next < slots.count; next += kAhead) {
    State others[kAhead];
    EF_UNROLL
    for (int i = 0; i < kAhead; ++i)
      others[i] = fetch(slots.first + min(next + i, slots.count - 1));
    EF_UNROLL
    for (int i = 0; i < kAhead; ++i) {
      if (next + i < slots.count) state.merge(others[i]);
    }
  }
  return true;
}

// Says whether `state` now covers the whole row, and this lane is the one to write it.
template <class State>
__device__ __forceinline__ bool merge_chunks(State& state, const Rows& rows, const Lane& lane,
                                             const Layout& layout, const MergeSpace& space) {
  if (__builtin_expect(lane.item.slot == kNone, true)) return lane.has_row();
  const auto all_slots = [&] { return rows.slots_of(lane.item); };
  return merge_slots(state, lane.item.slot, all_slots, lane, layout, space);
}

}  // namespace edgefuse
