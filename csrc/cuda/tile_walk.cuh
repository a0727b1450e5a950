// How a block of attention on tiles goes through its piece: the next tile is copied to shared
// memory while its warps work on this one.
#pragma once

#include "cuda/attention_backward.cuh"
#include "cuda/tile_products.cuh"

namespace edgefuse {
namespace {

// Each strip of each of a lane's rows is merged by itself, which keeps the partial results small.
constexpr int kMergesOfStrip = kTileWarps * kLaneRows;

// This thread's place in a launch with a block for each piece and head.
struct TileTask {
  const Windows& windows;
  const Shape& shape;
  const int index, head;
  const Piece piece;
  int rows[kLaneRows];

  __device__ TileTask(const Windows& windows, const Shape& shape)
      : windows(windows),
        shape(shape),
        index(blockIdx.x / shape.heads),
        head(blockIdx.x % shape.heads),
        piece(windows.pieces[index]) {
    EF_UNROLL
    for (int r = 0; r < kLaneRows; ++r) {
      const int row = warp_index() * kWarpRows + r * 8 + quad_index();
      rows[r] = __ldg(windows.rows + int64_t{piece.window} * kWindowRows + row);
    }
  }

  // Says whether `state` now covers the whole window, and this lane is the one to write it.
  template <class State>
  __device__ bool merge(State& state, int strip, int r, const MergeSpace& space) const {
    if (piece.slots.count > 1) {
      const int part = (strip * shape.heads + head) * kMergesOfStrip + warp_index() * kLaneRows + r;
      const int before = part * windows.num_slots;
      const auto all = [&] { return Slots{before + piece.slots.first, piece.slots.count}; };
      constexpr Layout kWarp = kWarpLayout;
      if (!merge_slots(state, before + index, all, Lane(kWarp), kWarp, space)) return false;
    }
    return rows[r] != kNone;
  }

  // Stores `values` times `factor`, and says whether all are finite.
  __device__ bool store(Element* out, int strip, int r, Floats values, float factor) const {
    float probe = 0.0f;
    EF_UNROLL
    for (float& value : values.values) value *= factor, probe += 0.0f * value;
    quad_columns(shape, strip, head).store(out, rows[r], values);
    return probe == probe;
  }
};

// The end of a `RowSummary`.
struct alignas(8) TileSummary {
  float delta;
  float log2_sum;
};

// A warp's view of one tile: a head of two tensors, and by source the columns' summaries.
template <int kStrips>
struct AttentionTile {
  static constexpr int kSummariesAt = 2 * TileRows<kStrips>::kBytes;
  static constexpr int kBytes = kSummariesAt + kTileSources * sizeof(TileSummary);
  TileRows<kStrips> first, second;
  uint32_t summaries;  // the address of this lane's first
  uint32_t bits;       // of this warp's rows, in the first and third byte

  // Whether entry i of block j of this lane's `TileScores` is an edge.
  __device__ bool has(int j, int i) const { return bits & 1u << (i % 2 * 16 + j * 2 + i / 2); }

  // Of this lane's two columns of block j.
  __device__ Array<TileSummary, 2> summaries_of(int j) const {
    Array<TileSummary, 2> pair;
    asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(pair[0].delta), "=f"(pair[0].log2_sum), "=f"(pair[1].delta),
                   "=f"(pair[1].log2_sum)
                 : "r"(summaries + j * 8 * int{sizeof(TileSummary)}));
    return pair;
  }
};

// This thread's share of the copies. A quad takes one source.
template <int kStrips, bool kWithSummaries>
class TileCopies {
 public:
  __device__ TileCopies(const TileTask& task, const Input<Element>& first,
                        const Input<Element>& second, const RowSummary* summaries, uint32_t tile)
      : heads_(task.shape.heads), row_bytes_{first.row_bytes, second.row_bytes} {
    const int place = threadIdx.x / kQuadLanes, pack = threadIdx.x % kQuadLanes;
    const int column = task.head * task.shape.pitch + pack * kPackValues;
    columns_left_ = held(task.shape.pitch - pack * kPackValues);
    rows_[0] = held(first.data + column), rows_[1] = held(second.data + column);
    rows_to_ = held(tile + place * TileRows<kStrips>::kRowBytes + pack * 16);
    if constexpr (kWithSummaries) {
      summaries_ = held(&summaries[task.head].delta);
      summary_to_ = held<uint32_t>(tile + Tile::kSummariesAt + place * sizeof(TileSummary));
    }
  }

  // Which of a tile's listed sources the bitmaps mean by this quad's column of a product.
  __device__ static int listed_source() {
    const int place = threadIdx.x / kQuadLanes;
    return place / 8 * 8 + place % 2 * 4 + place % 8 / 2;
  }

  // Into the tile that is `offset` bytes on. No source gives zeros.
  __device__ void start(int source, int offset) const {
    const int row = max(source, 0);
    EF_UNROLL
    for (int i = 0; i < 2 * kStrips; ++i) {
      const int tensor = i % 2, skipped = i / 2 * kWarpFeatures;
      copy_async<16>(
          rows_to_ + offset + tensor * TileRows<kStrips>::kBytes + skipped * sizeof(Element),
          strided(rows_[tensor], row, row_bytes_[tensor]) + skipped,
          source != kNone && skipped < columns_left_);
    }
    if (kWithSummaries && threadIdx.x % kQuadLanes == 0) {
      copy_async<sizeof(TileSummary)>(summary_to_ + offset,
                                      strided(summaries_, row, heads_ * sizeof(RowSummary)),
                                      source != kNone);
    }
    commit_copies();
  }

 private:
  using Tile = AttentionTile<kStrips>;
  int heads_, columns_left_;
  uint32_t row_bytes_[2], rows_to_, summary_to_;
  const Element* rows_[2];
  const float* summaries_;
};

// Calls visit(tile) for each tile of the block's piece.
template <int kStrips, bool kWithSummaries, class Visit>
__device__ __forceinline__ void for_each_tile(const TileTask& task, const Input<Element>& first,
                                              const Input<Element>& second,
                                              const RowSummary* summaries, Visit visit) {
  using Tile = AttentionTile<kStrips>;
  __shared__ uint4 memory[2 * Tile::kBytes / sizeof(uint4)];
  const uint32_t start = shared_address(memory);
  const TileCopies<kStrips, kWithSummaries> copies(task, first, second, summaries, start);
  const TileRows<kStrips> rows(start);
  const uint32_t own_summaries = held<uint32_t>(start + Tile::kSummariesAt +
                                                threadIdx.x % kQuadLanes * 2 * sizeof(TileSummary));
  const int first_bit = held(4 * warp_index());

  // Bitmaps are loaded one tile ahead, and sources two.
  const int64_t skipped = int64_t{task.piece.first_tile} * kTileSources;
  const int32_t* sources = held(task.windows.sources + skipped + copies.listed_source());
  const uint64_t* bitmaps = held(task.windows.bitmaps + skipped + threadIdx.x % kWarpLanes);
  int left = task.piece.end_tile - task.piece.first_tile;
  int source = left > 0 ? __ldg(sources) : kNone;
  uint64_t bitmap = 0;
  const auto fetch_next = [&](int stage) {
    copies.start(source, stage * Tile::kBytes);
    if (left > 0) bitmap = __ldg(bitmaps);
    sources += kTileSources, bitmaps += kWarpLanes;
    source = left > 1 ? __ldg(sources) : kNone;
  };

  fetch_next(0);
#pragma unroll 1
  while (left > 0) {
    EF_UNROLL
    for (int stage = 0; stage < 2 && left > 0; ++stage) {
      const auto of_step = [&](uint32_t word) { return word >> first_bit & 0x000f000f; };
      const uint32_t bits = of_step(bitmap) + 16 * of_step(bitmap >> 32);
      await_copies<0>();
      __syncthreads();  // this tile has arrived, and all warps are done with the last one
      --left;
      fetch_next(1 - stage);
      const int at = stage * Tile::kBytes;
      visit(Tile{rows.moved(at), rows.moved(at + rows.kBytes), own_summaries + at, bits});
    }
  }
  await_copies<0>();
}

}  // namespace
}  // namespace edgefuse
