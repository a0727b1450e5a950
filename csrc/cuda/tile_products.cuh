// The two products of attention on a tile, for one warp and halves. A head is `kStrips` strips of
// 32 features. In mma's layout, quad g of the warp has rows g and g + 8 of its 16.
#pragma once

#include "cuda/tiles.cuh"
#include "cuda/walk.cuh"

namespace edgefuse {
namespace {

constexpr int kWarpRows = kWindowRows / kTileWarps;
constexpr int kLaneRows = 2;
constexpr int kTileBlocks = kTileSources / 8;
constexpr bool kIsBFloat16 = kSame<Element, BFloat16>;

using Quad = OwnedEdges<kQuadLanes, true>;

__device__ int warp_index() { return threadIdx.x / kWarpLanes; }
__device__ int quad_index() { return threadIdx.x % kWarpLanes / kQuadLanes; }

// The same value, which the compiler must now keep in a register. It would rather work an address
// out again for every tile, which took a third of the instructions.
template <class T>
__device__ __forceinline__ T held(T value) {
  return __shfl_sync(kFullMask, value, threadIdx.x % kWarpLanes);
}

template <class T>
__device__ __forceinline__ T* held(T* pointer) {
  return reinterpret_cast<T*>(held(reinterpret_cast<uint64_t>(pointer)));
}

// The rows of a tile's sources in shared memory, as a lane reads them into right operands.
template <int kStrips>
class TileRows {
 public:
  static constexpr int kRowBytes = (kStrips * kQuadLanes + 1) * 16;  // odd, to spread over banks
  static constexpr int kBytes = kTileSources * kRowBytes;

  __device__ explicit TileRows(uint32_t first_row) {
    const int lane = threadIdx.x % kWarpLanes;
    for_dots_ = held(first_row + lane % 8 * kRowBytes + lane / 8 * 16);
    for_sums_ = held(first_row + lane % 16 * kRowBytes + lane / 16 * 16);
  }

  __device__ TileRows moved(int bytes) const {
    TileRows rows = *this;
    rows.for_dots_ += bytes, rows.for_sums_ += bytes;
    return rows;
  }

  // Two steps over the features, for block j of eight sources.
  __device__ Array<uint32_t, 4> for_dots(int j, int strip) const {
    return matrices<false>(for_dots_ + j * 8 * kRowBytes + strip * kQuadLanes * 16);
  }
  // One step over the sources, for this pack of features and the next.
  __device__ Array<uint32_t, 4> for_sums(int step, int pack) const {
    return matrices<true>(for_sums_ + step * kStepSources * kRowBytes + pack * 16);
  }

 private:
  template <bool kTransposed>
  __device__ static Array<uint32_t, 4> matrices(uint32_t row) {
    Array<uint32_t, 4> words;
#define EF_LDMATRIX(form)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])           \
               : "r"(row))
    if constexpr (kTransposed) {
      EF_LDMATRIX(".trans");
    } else {
      EF_LDMATRIX("");
    }
#undef EF_LDMATRIX
    return words;
  }

  uint32_t for_dots_, for_sums_;
};

// A number for each of the warp's rows and the tile's sources.
struct TileScores {
  float values[kTileBlocks][4] = {};  // entry i is of the lane's row i / 2

  // Calls visit(value, j, i).
  template <class Visit>
  __device__ void for_each(Visit visit) {
    EF_UNROLL
    for (int k = 0; k < kTileBlocks * 4; ++k) visit(values[k / 4][k % 4], k / 4, k % 4);
  }
};

// One head of the warp's rows, as left operands.
template <int kStrips>
class OwnRows {
 public:
  __device__ OwnRows(const Input<Element>& input, const Shape& shape, int head,
                     const int (&rows)[kLaneRows]) {
    EF_UNROLL
    for (int k = 0; k < kStrips * 8; ++k) {
      const int row = rows[k % 2], column = k / 2 * 8 + threadIdx.x % kQuadLanes * 2;
      const auto* word =
          reinterpret_cast<const uint32_t*>(input.at(row, head * shape.pitch + column));
      words_[k / 4][k % 4] = row != kNone && column < shape.pitch ? __ldg(word) : 0;
    }
  }

  // They are added to `dots`.
  __device__ TileScores dots(const TileRows<kStrips>& others, TileScores dots = {}) const {
    EF_UNROLL
    for (int k = 0; k < kStrips * kTileBlocks; ++k) {
      const int strip = k / kTileBlocks, j = k % kTileBlocks;
      const auto right = others.for_dots(j, strip);
      mma<kIsBFloat16>(dots.values[j], words_[2 * strip], {right[0], right[1]});
      mma<kIsBFloat16>(dots.values[j], words_[2 * strip + 1], {right[2], right[3]});
    }
    return dots;
  }

 private:
  uint32_t words_[2 * kStrips][4];
};

// For each of the warp's rows, a sum of the sources' rows with fp32 weights.
template <int kStrips>
class WeightedSums {
 public:
  __device__ void scale(int r, float factor) {
    EF_UNROLL
    for (auto& pack : sums_) pack[2 * r] *= factor, pack[2 * r + 1] *= factor;
  }

  __device__ void add(TileScores weights, const TileRows<kStrips>& others) {
    if constexpr (!kIsBFloat16) fit_range(weights);
    EF_UNROLL
    for (int step = 0; step < kTileSteps; ++step) {
      // A weight is two halves, so that its rounding is far below that of the result.
      uint32_t high[4], low[4];
      EF_UNROLL
      for (int k = 0; k < 4; ++k) {
        const float* const pair = weights.values[2 * step + k / 2] + k % 2 * 2;
        const Packed<Element, 2> rounded{high[k] = to_word<Element>(pair)};
        const float rest[] = {pair[0] - rounded[0], pair[1] - rounded[1]};
        low[k] = to_word<Element>(rest);
      }
      EF_UNROLL
      for (int pack = 0; pack < kStrips * kQuadLanes; pack += 2) {
        const auto right = others.for_sums(step, pack);
        EF_UNROLL
        for (int k = 0; k < 4; ++k) {
          const int i = k % 2;
          mma<kIsBFloat16>(sums_[pack + i], k < 2 ? low : high, {right[2 * i], right[2 * i + 1]});
        }
      }
    }
  }

  // A strip of one of the lane's rows, as `Columns` lays it out. The whole warp must call it.
  __device__ Floats row(int strip, int r) const {
    Floats row;
    EF_UNROLL
    for (int c = 0; c < kLaneValues; ++c) {
      row[c] = sums_[strip * kQuadLanes + c / 2][2 * r + c % 2] / gain_[r];
    }
    // A lane has two features of each pack. A butterfly transposes these pairs over the quad.
    EF_UNROLL
    for (int distance = 1; distance < kQuadLanes; distance *= 2) {
      const bool is_upper = threadIdx.x & distance;
      EF_UNROLL
      for (int c = 0; c < kLaneValues; ++c) {
        if (c / 2 & distance) continue;
        float &near = row[c], &far = row[c + 2 * distance];
        const float theirs = __shfl_xor_sync(kFullMask, is_upper ? near : far, distance);
        near = is_upper ? theirs : near, far = is_upper ? far : theirs;
      }
    }
    return row;
  }

 private:
  // fp16 has a narrow range. So a row's weights are multiplied by a power of two that takes the
  // largest so far to the top of it.
  __device__ void fit_range(TileScores& weights) {
    float largest[kLaneRows] = {kSmallest, kSmallest};
    weights.for_each(
        [&](float each, int, int i) { largest[i / 2] = fmaxf(largest[i / 2], fabsf(each)); });
    EF_UNROLL
    for (int r = 0; r < kLaneRows; ++r) {
      const float power = __uint_as_float(__float_as_uint(Quad::highest(largest[r])) & 0x7f800000);
      const float gain = fminf(gain_[r], __fdividef(kTop, power));
      scale(r, __fdividef(gain, gain_[r]));
      gain_[r] = gain;
    }
    weights.for_each([&](float& each, int, int i) { each *= gain_[i / 2]; });
  }

  static constexpr float kTop = 0x1p14f, kSmallest = 0x1p-50f;
  float sums_[kStrips * kQuadLanes][4] = {};
  float gain_[kLaneRows] = {kIsBFloat16 ? 1 : kTop / kSmallest, kIsBFloat16 ? 1 : kTop / kSmallest};
};

}  // namespace
}  // namespace edgefuse
