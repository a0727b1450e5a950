// Gathers rows from the device's own memory, or from a cache there and from pinned host memory.
#pragma once

#include "sampling/loops.h"

namespace edgefuse::sampling {

// Enough reads in flight to fill the bus. More threads would only wait, in the training's place.
constexpr int64_t kBusThreads = 1 << 16;
constexpr int kMostRowLanes = 32;

struct alignas(16) Bytes16 {
  uint64_t halves[2];
};

// A row lies within one warp, so that its reads cross the bus in few, large requests.
template <class Piece>
struct GatherPieces : GatherRows {
  int lane_bits;

  EF_STEP int64_t count() const { return GatherRows::count << lane_bits; }
  EF_STEP void operator()(int64_t index) const {
    const int64_t lanes = int64_t{1} << lane_bits, row = index >> lane_bits, id = ids[row];
    const int64_t place = places ? places[id] : kNone;
    const auto* from = reinterpret_cast<const Piece*>(place == kNone ? rows + id * pitch
                                                                     : cached + place * row_bytes);
    auto* const to = reinterpret_cast<Piece*>(out + row * row_bytes);
    const int64_t num_pieces = row_bytes / sizeof(Piece);
    for (int64_t i = index & (lanes - 1); i < num_pieces; i += lanes) to[i] = from[i];
  }
};

template <class Piece>
void gather_in(const GatherRows& call, const Runtime& runtime) {
  const uint64_t lanes = std::clamp<int64_t>(call.row_bytes / sizeof(Piece), 1, kMostRowLanes);
  const int lane_bits = std::bit_width(lanes - 1);
  const int64_t threads = call.count << lane_bits;
  for_each(GatherPieces<Piece>{call, lane_bits},
           call.crosses_bus ? std::min(threads, kBusThreads) : threads, runtime);
}

void run(const GatherRows& call, const Runtime& runtime) {
  const uint64_t alignment = reinterpret_cast<uintptr_t>(call.rows) | call.row_bytes | call.pitch;
  if (alignment % 16 == 0) return gather_in<Bytes16>(call, runtime);
  if (alignment % 8 == 0) return gather_in<uint64_t>(call, runtime);
  if (alignment % 4 == 0) return gather_in<uint32_t>(call, runtime);
  alignment % 2 == 0 ? gather_in<uint16_t>(call, runtime) : gather_in<uint8_t>(call, runtime);
}

}  // namespace edgefuse::sampling
