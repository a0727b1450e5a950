// Compile-time launch settings. The run-time ones are `LaunchSettings`, and come from Python.
#pragma once

#include "common/rows.h"
#include "common/scores.h"

namespace edgefuse {

constexpr int kBlockThreads = 128;  // of the kernels that do not use `Walk`
constexpr int kLargestBlock = 1024;
constexpr bool kHalf = sizeof(Element) == 2;

// A pack is one 128-bit vector load. A lane holds this many of a row; attention has registers for
// only one.
#ifdef EDGEFUSE_SCORE
constexpr int kLanePacks = 1;
#else
constexpr int kLanePacks = kHalf ? 1 : 2;
#endif

struct Tuning {
  int batch;                 // gathers that a lane has in flight
  int threads;               // resident on an SM: the occupancy, which sets the register budget
  bool no_rotation = false;  // for these two, see `Walk::for_each_batch`
  bool ids_first = false;
  int holders = 4;  // lanes that share the loading of a batch's ids; a group must have as many

  // Which have a lane for each edge of a batch.
  EF_INLINE constexpr Tuning for_wide_groups() const {
    return {batch, threads, no_rotation, ids_first, batch};
  }
  EF_INLINE constexpr int fewest_blocks() const { return ceil_div(threads, kLargestBlock); }
  EF_INLINE constexpr int largest_block() const { return threads / fewest_blocks(); }
};

#define EF_TUNED(tuning) __launch_bounds__(tuning.largest_block(), tuning.fewest_blocks())

// EVOLVE-BLOCK-START sum-tuning for sum
constexpr Tuning kSumTuning{
    .batch = kHalf ? 8 : 4,         // try: {2 | 4 | 8}
    .threads = kHalf ? 1024 : 768,  // try: {512 | 640 | 768 | 1024 | 1280}
    .no_rotation = false,           // try: {false | true}
    .ids_first = !kHalf,            // try: {false | true}
};
// EVOLVE-BLOCK-END
constexpr Tuning kShortSumTuning{4, 1024};

// EVOLVE-BLOCK-START extreme-tuning for extreme
constexpr Tuning kExtremeTuning{
    .batch = 4,                    // try: {2 | 4 | 8}
    .threads = kHalf ? 768 : 640,  // try: {512 | 640 | 768 | 1024 | 1280}
    .no_rotation = false,          // try: {false | true}
    .ids_first = !kHalf,           // try: {false | true}
};
// EVOLVE-BLOCK-END
// EVOLVE-BLOCK-START plain-extreme-tuning for extreme
constexpr Tuning kPlainExtremeTuning{
    .batch = kHalf ? 8 : 4,  // try: {2 | 4 | 8}
    .threads = 768,          // try: {512 | 640 | 768 | 1024 | 1280}
    .no_rotation = false,    // try: {false | true}
    .ids_first = !kHalf,     // try: {false | true}
};
// EVOLVE-BLOCK-END
constexpr Tuning kArgmaxTuning{.batch = 4, .threads = kHalf ? 640 : 512, .no_rotation = kHalf};
constexpr Tuning kEdgeDotTuning{4, 768};

#ifdef EDGEFUSE_SCORE
constexpr bool kIsGatV2 = Score::kPairwise && Score::kHasAtt;
// In fp32 a product would be six of bf16, and no faster than gathers.
constexpr bool kAttendsOnTiles = kHalf && kSame<Score, DotScore>;

// EVOLVE-BLOCK-START attend-tuning for attention
constexpr Tuning kAttendTuning{
    .batch = 4,                                           // try: {2 | 4 | 8}
    .threads = kHalf ? 640 : (kGathersKey ? 768 : 1024),  // try: {512 | 640 | 768 | 1024 | 1280}
    .no_rotation = true,                                  // try: {false | true}
};
// EVOLVE-BLOCK-END

// EVOLVE-BLOCK-START by-source-tuning for attention
constexpr Tuning kBySourceTuning{
    .batch = 4,                               // try: {2 | 4 | 8}
    .threads = kHalf ? 512 : 640,             // try: {384 | 512 | 640 | 768}
    .no_rotation = true,                      // try: {false | true}
    .ids_first = !kHalf && Score::kPairwise,  // try: {false | true}
};
// EVOLVE-BLOCK-END

// EVOLVE-BLOCK-START by-destination-tuning for attention
constexpr Tuning kByDestinationTuning{
    .batch = 8,                                           // try: {2 | 4 | 8}
    .threads = kHalf ? (kGathersKey ? 896 : 768) : 1024,  // try: {512 | 640 | 768 | 1024 | 1280}
    .no_rotation = kHalf && kIsGatV2,                     // try: {false | true}
};
// EVOLVE-BLOCK-END
constexpr Tuning kShortByDestinationTuning{4, 1024, true};
#endif

// Heads narrower than a quad (four lanes).
constexpr Tuning kNarrowTuning{2, kHalf ? 512 : 768};
// Kernels that read per-edge rows, or heads wider than a warp.
constexpr Tuning kGeneralTuning{2, 512};

}  // namespace edgefuse
