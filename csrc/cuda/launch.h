// The host side of a launch: grids, lane layouts, and the workspace for merging chunks.
#pragma once

#include <cuda_bf16.h>  // these two are for edits by gnn-evolve, which may not #include
#include <cuda_fp16.h>

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "common/calls.h"
#include "cuda/merge.cuh"

namespace edgefuse {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("edgefuse: CUDA error: ") + cudaGetErrorString(status));
  }
}

// This library has its own copy of the CUDA runtime, which must be told the device.
inline cudaStream_t enter(const Runtime& runtime) {
  check(cudaSetDevice(runtime.device));
  return static_cast<cudaStream_t>(runtime.stream);
}

inline bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus capture;
  check(cudaStreamIsCapturing(stream, &capture));
  return capture != cudaStreamCaptureStatusNone;
}

struct Geometry {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
};

// Programmatic dependent launch (PDL), from Hopper on: blocks may be scheduled while the stream's
// previous kernel drains, which saves about a microsecond. Code compiled for an older GPU has no
// `pdl_wait`, so it is launched as usual.
template <class... Parameters, class... Arguments>
void launch_pdl(void (*kernel)(Parameters...), const Geometry& geometry, const Runtime& runtime,
                const Arguments&... arguments) {
  const cudaStream_t stream = enter(runtime);
  thread_local int known_device = kNone;
  thread_local bool waits = false;
  if (known_device != runtime.device) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kernel));
    known_device = runtime.device, waits = attributes.ptxVersion >= 90;
  }
  cudaLaunchAttribute early{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  // CUDA graphs support PDL only from 12.3 on, and have short launch gaps anyway.
  const unsigned count = waits && !is_capturing(stream);
  const cudaLaunchConfig_t config{geometry.grid, geometry.block, geometry.shared_bytes,
                                  stream,        &early,         count};
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// Lifts a kernel's limit of 48 KiB of dynamic shared memory, and says how many bytes it may have.
template <auto kKernel>
int allow_all_shared_memory(const Runtime& runtime) {
  thread_local int known_device = kNone, bytes = 0;
  if (known_device != runtime.device) {
    enter(runtime);
    check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, runtime.device));
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
    known_device = runtime.device;
  }
  return bytes;
}

// For heads that can each occupy `lanes_wanted` lanes.
inline Layout lane_layout(int heads, int lanes_wanted, int max_head_lanes, int max_group_lanes) {
  const auto log2_up = [](unsigned count) -> int { return std::bit_width(count - 1); };
  const int head = std::min(log2_up(lanes_wanted), log2_up(max_head_lanes));
  const int group = std::clamp(log2_up(max_group_lanes), head, head + log2_up(heads));
  return {head, group, ceil_div(lanes_wanted, 1 << head), ceil_div(heads, 1 << (group - head))};
}

// A group of lanes for each item.
inline dim3 item_grid(const Rows& rows, const Layout& layout) {
  const int64_t blocks = ceil_div<int64_t>(rows.num_items << layout.group_shift, kBlockThreads);
  return dim3(blocks, layout.strips_per_head, layout.head_strips);
}

constexpr int kWholeRows = kWarpLanes * 16 * kLanePacks;

// `whole_heads` keeps a head in one strip if it can be, for kernels that sum across its columns.
// A group is never narrower than a quad, whose lanes share the loading of ids.
inline Layout feature_layout(const Shape& shape, int strip_bytes, bool whole_heads) {
  constexpr int kLaneBytes = 16 * kLanePacks;
  const int strip_lanes = std::clamp(strip_bytes / kLaneBytes, kQuadLanes, kWarpLanes);
  const int filled = ceil_div<int>(shape.pitch, kLaneBytes / sizeof(Element));
  const int least = ceil_div<int>(kQuadLanes, std::bit_ceil<unsigned>(shape.heads));
  return lane_layout(shape.heads, std::max(filled, least), whole_heads ? kWarpLanes : strip_lanes,
                     strip_lanes);
}

// Zeroed counters. A kernel leaves them at zero, so launches on one stream share them and need no
// memset. A captured launch gets its own, because it may be replayed on any stream.
inline std::shared_ptr<void> arrival_counters(int64_t count, const Runtime& runtime) {
  const cudaStream_t stream = enter(runtime);
  const auto zeroed = [&](int64_t size) {
    auto counters = runtime.allocate(size * sizeof(unsigned));
    check(cudaMemsetAsync(counters.get(), 0, size * sizeof(unsigned), stream));
    return counters;
  };
  if (is_capturing(stream)) return zeroed(count);

  struct Kept {
    std::shared_ptr<void> counters;
    int64_t count = 0;
  };
  static std::mutex mutex;
  // Never destroyed: PyTorch's allocator may be gone by the time that statics are.
  static auto& by_stream = *new std::map<std::pair<int, cudaStream_t>, Kept>;
  const std::lock_guard lock(mutex);
  Kept& kept = by_stream[{runtime.device, stream}];
  if (kept.count < count) kept = {zeroed(count), count};
  return kept.counters;
}

// Owns a `MergeSpace`, for lanes whose partial result has `state_bytes`.
class MergeBuffers {
 public:
  MergeBuffers(int64_t num_slots, const Layout& layout, size_t state_bytes,
               const Runtime& runtime) {
    const int64_t groups =
        std::max<int64_t>(num_slots, 1) * layout.strips_per_head * layout.head_strips;
    const int64_t lane_bytes = ceil_div(state_bytes, sizeof(uint4)) * sizeof(uint4);
    partials_ = runtime.allocate((groups << layout.group_shift) * lane_bytes);
    arrivals_ = arrival_counters(groups, runtime);
  }

  MergeSpace space() const {
    return {static_cast<uint4*>(partials_.get()), static_cast<unsigned*>(arrivals_.get())};
  }

 private:
  std::shared_ptr<void> partials_, arrivals_;
};

// Launches kernel(call, layout, merge_space, extra...) with a group for each item of a plan.
template <class State, class Call, class... Extra>
void launch_merging(void (*kernel)(Call, Layout, MergeSpace, Extra...), const Call& call,
                    const Rows& rows, const Layout& layout, const Runtime& runtime,
                    Extra... extra) {
  if (rows.num_items == 0) return;
  const cudaStream_t stream = enter(runtime);
  const MergeBuffers merges(rows.num_slots(), layout, sizeof(State), runtime);
  kernel<<<item_grid(rows, layout), kBlockThreads, 0, stream>>>(call, layout, merges.space(),
                                                                extra...);
  check(cudaGetLastError());
}

// On short rows most of a batch of eight would be empty, so some kernels have a smaller batch.
inline bool has_short_rows(const Rows& rows) { return rows.num_edges < int64_t{6} * rows.num_rows; }

// The grid and block of a kernel that uses `Walk`, and was compiled for `tuning`.
inline Geometry walk_geometry(const Rows& rows, const Layout& layout, const Tuning& tuning) {
  constexpr int64_t kMostBlocks = 1 << 22;  // keeps `Walk`'s steps within 32 bits
  const int per_block = tuning.threads / rows.launch.blocks_per_sm / kWarpLanes * kWarpLanes;
  const int threads = std::clamp(per_block, kWarpLanes, tuning.largest_block());
  const int64_t items = int64_t{threads >> layout.group_shift} * rows.launch.rounds;
  const int64_t blocks =
      rows.spans ? rows.num_spans : std::min(ceil_div(rows.num_items, items), kMostBlocks);
  return {dim3(blocks, layout.strips_per_head, layout.head_strips), dim3(threads)};
}

// Launches kernel(call, layout, merge_space, extra...). `State` is a lane's partial result.
template <class State, class Kernel, class Call, class... Extra>
void launch_walk(Kernel kernel, const Geometry& geometry, const Call& call, const Rows& rows,
                 const Layout& layout, const Runtime& runtime, Extra... extra) {
  if (rows.num_items == 0) return;
  const MergeBuffers merges(rows.num_slots(), layout, sizeof(State), runtime);
  launch_pdl(kernel, geometry, runtime, call, layout, merges.space(), extra...);
}

}  // namespace edgefuse
