// The launches of attention on tiles. The gather kernels are launched behind them, and do the work
// again only if the tiles' flag is set.
#pragma once

#include "cuda/launch.h"
#include "cuda/tile_attention.cuh"

namespace edgefuse {
namespace {

constexpr int kMostTileStrips = 4;

inline bool suits_tiles(const AttentionInputs& in, const Shape& shape) {
  const bool is_bare = !in.attr && !in.bias && !in.dropout.seed;
  return is_bare && in.constant > 0 && shape.pitch <= kMostTileStrips * kWarpFeatures;
}

// Calls run.operator()<strips>() with the fewest that hold a head.
template <class Run>
void with_strips(const Shape& shape, Run run) {
  if constexpr (kAttendsOnTiles) {
    if (shape.pitch <= kWarpFeatures) return run.template operator()<1>();
    if (shape.pitch <= 2 * kWarpFeatures) return run.template operator()<2>();
    run.template operator()<kMostTileStrips>();
  }
}

inline std::shared_ptr<void> cleared_flag(const Runtime& runtime) {
  auto flag = runtime.allocate(sizeof(bool));
  check(cudaMemsetAsync(flag.get(), 0, sizeof(bool), enter(runtime)));
  return flag;
}

inline void stand_by(Rows& rows, const std::shared_ptr<void>& flag) {
  rows.only_if = static_cast<const bool*>(flag.get());
  rows.launch.rounds = 32;  // a launch that seldom has work should have few blocks to start
}

// Launches kernel(arguments..., merge_space, flag). `State` is what a lane merges at a time.
template <class State, int kStrips, class Kernel, class... Arguments>
void launch_on_tiles(Kernel kernel, const Windows& windows, const Shape& shape, void* flag,
                     const Runtime& runtime, const Arguments&... arguments) {
  const int64_t merges = int64_t{windows.num_slots} * shape.heads * kStrips * kMergesOfStrip;
  const MergeBuffers buffers(merges, kWarpLayout, sizeof(State), runtime);
  launch_pdl(kernel, {dim3(windows.num_pieces * shape.heads), dim3(kBlockThreads)}, runtime,
             arguments..., buffers.space(), static_cast<bool*>(flag));
}

// Where the call has windows, these run it on them, and make its rows stand by. The result is the
// flag, which must outlive the rows' launches.
inline std::shared_ptr<void> try_on_tiles(Attention& call, const Runtime& runtime) {
  if (!kAttendsOnTiles || !call.windows.pieces) return nullptr;
  const auto flag = cleared_flag(runtime);
  with_strips(call.shape, [&]<int kStrips>() {
    launch_on_tiles<WeightedValues, kStrips>(attend_on_tiles<kStrips>, call.windows, call.shape,
                                             flag.get(), runtime, call);
  });
  stand_by(call.by_dst, flag);
  return flag;
}

inline std::shared_ptr<void> try_on_tiles(AttentionBackward& call, const RowSummary* summaries,
                                          const Runtime& runtime) {
  if (!kAttendsOnTiles || !call.dst_windows.pieces || !call.src_windows.pieces) return nullptr;
  const auto flag = cleared_flag(runtime);
  with_strips(call.shape, [&]<int kStrips>() {
    launch_on_tiles<Floats, kStrips>(backward_on_tiles<kStrips, false>, call.dst_windows,
                                     call.shape, flag.get(), runtime, call, summaries);
    launch_on_tiles<SourceGradients<DotScore>, kStrips>(backward_on_tiles<kStrips, true>,
                                                        call.src_windows, call.shape, flag.get(),
                                                        runtime, call, summaries);
  });
  stand_by(call.by_dst, flag);
  stand_by(call.by_src, flag);
  return flag;
}

}  // namespace
}  // namespace edgefuse
