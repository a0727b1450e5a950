// SpMM on tensor cores: the sources' rows are multiplied by a dense tile of zeros and ones.
//
// A warp takes one piece of a window and 32 features, through a pipeline of its own. Up to four
// warps form a team, which divides a piece's tiles and adds up in shared memory.
#pragma once

#include "cuda/factors.cuh"
#include "cuda/reduction.cuh"
#include "cuda/tiles.cuh"

namespace edgefuse {
namespace {

constexpr int kStages = 2;
// A quad ends with these many rows of the window, each as `Columns` lays it out.
constexpr int kQuadRows = kWindowRows * kQuadLanes / kWarpLanes;
// One bit makes a 2 in either half format, so that is what stands for an edge.
constexpr uint32_t kTwos = 0x40004000;

// One tile in shared memory.
struct alignas(16) Stage {
  static constexpr int kPacks = kWarpFeatures / kPackValues;
  uint4 packs[kTileSources][kPacks];
  uint32_t bitmaps[kWarpLanes][kTileSteps];
  float scales[kTileSources];

  // Swizzled, so that the four sources of a quad do not conflict in the banks.
  __device__ uint4& pack(int source, int index) {
    return packs[source][index ^ (source & (kHalf ? 2 : 3))];
  }
};

union WarpMemory {
  Stage stages[kStages];
  float4 sums[kQuadRows][kLaneValues / 4][kWarpLanes];
};

// A lane's share of a step's rows, as right operands: four features of four sources. A float is
// split into bf16 terms: three hold all of its 24 bits, and two are ample for a half's result.
template <bool kScaled>
struct Operands {
  static constexpr int kTerms = kHalf ? 1 + kScaled : 3;
  static constexpr bool kBFloat16 = kTerms > 1 || kSame<Element, BFloat16>;
  uint32_t words[4][kTerms][2];  // by feature, with the smallest term first

  __device__ Operands(Stage& stage, int step) {
    const int quad = threadIdx.x % kWarpLanes / kQuadLanes;
    Packed<Element, 4> rows[4];
    float scales[4];
    EF_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int source = step * kStepSources + i * kQuadLanes + threadIdx.x % kQuadLanes;
      // Quads 2t and 2t + 1 supply the features that `Columns` gives to lane t of a quad.
      if constexpr (kHalf) {
        const uint2 bits = reinterpret_cast<uint2*>(&stage.pack(source, quad / 2))[quad % 2];
        memcpy(&rows[i], &bits, sizeof(rows[i]));
      } else {
        const uint4 bits = stage.pack(source, quad / 2 + quad % 2 * kQuadLanes);
        memcpy(&rows[i], &bits, sizeof(rows[i]));
      }
      scales[i] = kScaled ? stage.scales[source] : 1.0f;
    }
    EF_UNROLL
    for (int feature = 0; feature < 4; ++feature) {
      EF_UNROLL
      for (int pair = 0; pair < 2; ++pair) {
        const auto &first = rows[2 * pair], &second = rows[2 * pair + 1];
        if constexpr (kTerms == 1) {
          words[feature][0][pair] = __byte_perm(first.words[feature / 2], second.words[feature / 2],
                                                feature % 2 ? kHighHalves : kLowHalves);
        } else {
          split(feature, pair,
                {first[feature] * scales[2 * pair], second[feature] * scales[2 * pair + 1]});
        }
      }
    }
  }

 private:
  static constexpr uint32_t kLowHalves = 0x5410, kHighHalves = 0x7632;

  __device__ void split(int feature, int pair, Array<float, 2> rest) {
    EF_UNROLL
    for (int term = kTerms - 1; term > 0; --term) {
      const uint32_t bits[] = {__float_as_uint(rest[0]), __float_as_uint(rest[1])};
      words[feature][term][pair] = __byte_perm(bits[0], bits[1], kHighHalves);
      EF_UNROLL
      for (int i = 0; i < 2; ++i) rest[i] -= __uint_as_float(bits[i] & 0xffff0000u);
    }
    words[feature][0][pair] = to_word<BFloat16>(rest.values);
  }
};

// Twice the sums of a window's rows, as fragments of 16 rows and 8 features.
struct Fragments {
  float sums[kWindowRows / 16][4][4] = {};

  // A tensor core's sum rounds towards zero. So in fp32 it is trusted with one tile only, and takes
  // the small terms first.
  template <bool kScaled>
  __device__ void add(Stage& stage) {
    using Step = Operands<kScaled>;
    const Step steps[kTileSteps] = {{stage, 0}, {stage, 1}};
    EF_UNROLL
    for (int block = 0; block < kWindowRows / 16; ++block) {
      uint32_t edges[kTileSteps][4];
      EF_UNROLL
      for (int i = 0; i < kTileSteps * 4; ++i) {
        const uint32_t bitmap = stage.bitmaps[threadIdx.x % kWarpLanes][i / 4];
        const int bit = 4 * block + i % 4;
        edges[i / 4][i % 4] = (bit <= 14 ? bitmap << (14 - bit & 15) : bitmap >> 1) & kTwos;
      }
      float parts[4][4] = {};
      EF_UNROLL
      for (int i = 0; i < Step::kTerms * kTileSteps * 4; ++i) {
        const int feature = i % 4, step = i / 4 % kTileSteps, term = i / 4 / kTileSteps;
        mma<Step::kBFloat16>(kHalf ? sums[block][feature] : parts[feature], edges[step],
                             steps[step].words[feature][term]);
      }
      EF_UNROLL
      for (int i = 0; i < (kHalf ? 0 : 16); ++i) sums[block][i / 4][i % 4] += parts[i / 4][i % 4];
    }
  }

  __device__ void store(WarpMemory& memory) const {
    EF_UNROLL
    for (int row = 0; row < kQuadRows; ++row) {
      EF_UNROLL
      for (int half = 0; half < 2; ++half) {
        const auto& of = sums[row / 2];
        const int i = row % 2 * 2 + half;
        memory.sums[row][half][threadIdx.x % kWarpLanes] = {of[0][i], of[1][i], of[2][i], of[3][i]};
      }
    }
  }
};

// Sums every `stride`th tile from `first` up to `end`, and leaves the result in `memory.sums`.
template <bool kScaled>
__device__ void sum_tiles(const Aggregate& call, int strip, int first, int end, int stride,
                          WarpMemory& memory) {
  const Windows& windows = call.windows;
  const int lane = threadIdx.x % kWarpLanes, pack = lane % Stage::kPacks;
  const int column = strip * kWarpFeatures + pack * kPackValues;
  const bool is_live = column < call.shape.width;
  const Input<Element> x{call.messages.x.data + (is_live ? column : 0), call.messages.x.row_bytes};

  const auto source_in = [&](int tile) {
    return tile < end ? __ldg(windows.sources + int64_t{tile} * kTileSources + lane) : kNone;
  };
  const auto start_copies = [&](int tile, int own_source, Stage& stage) {
    if (tile < end) {
      EF_UNROLL
      for (int i = 0; i < Stage::kPacks; ++i) {
        const int place = (i * kWarpLanes + lane) / Stage::kPacks;
        const int source = __shfl_sync(kFullMask, own_source, place);
        copy_async<16>(shared_address(&stage.pack(place, pack)),
                       strided(x.data, max(source, 0), x.row_bytes), is_live && source != kNone);
      }
      copy_async<8>(shared_address(stage.bitmaps[lane]),
                    windows.bitmaps + int64_t{tile} * kWarpLanes + lane, true);
      if (kScaled) {
        copy_async<4>(shared_address(stage.scales + lane),
                      call.messages.src_scale + max(own_source, 0), true);
      }
    }
    commit_copies();
  };

  int sources[kStages];
  EF_UNROLL
  for (int i = 0; i < kStages; ++i) sources[i] = source_in(first + i * stride);
  EF_UNROLL
  for (int i = 0; i < kStages - 1; ++i)
    start_copies(first + i * stride, sources[i], memory.stages[i]);

  Fragments fragments;
  int next_source = sources[kStages - 1];
  unsigned round = 0;
#pragma unroll 1
  for (int tile = first; tile < end; tile += stride, ++round) {
    const int ahead = tile + (kStages - 1) * stride;
    start_copies(ahead, next_source, memory.stages[(round + kStages - 1) % kStages]);
    next_source = source_in(ahead + stride);
    await_copies<kStages - 1>();
    __syncwarp();
    fragments.add<kScaled>(memory.stages[round % kStages]);
    __syncwarp();
  }
  fragments.store(memory);
}

// A tile also multiplies the rows of non-neighbours, by zero, which spreads a NaN or an infinity.
// So a lane whose sums are not finite takes them again, from the row's own edges.
__device__ __noinline__ Floats sum_edges(const int32_t* first, const int32_t* end, Input<Element> x,
                                         const float* scales, Shape shape, int strip) {
  const Columns cols = quad_columns(shape, strip);
  Floats sum{};
#pragma unroll 4
  for (const int32_t* source = first; source < end; ++source) {
    const Row row = cols.load(x, *source, true);
    const float scale = node_scale(scales, *source);
    EF_UNROLL
    for (int c = 0; c < kLaneValues; ++c) sum[c] += row[c] * scale;
  }
  return sum;
}

// Adds up `count` partial results of a lane, in order. load(i, half) gives four of the values.
template <class Load>
__device__ Floats add_up(int count, Load load) {
  Floats sum{};
#pragma unroll 4
  for (int i = 0; i < count; ++i) {
    const float4 low = load(i, 0), high = load(i, 1);
    sum.merge({low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w});
  }
  return sum;
}

template <bool kScaled>
__global__ __launch_bounds__(kBlockThreads, 4) void tile_sum(Aggregate call, int num_strips,
                                                             MergeSpace space) {
  __shared__ WarpMemory memory[kTileWarps];
  pdl_wait();
  const Windows& windows = call.windows;
  const int warp = threadIdx.x / kWarpLanes, lane = threadIdx.x % kWarpLanes;
  const int team = 1 << windows.team_shift, member = warp & (team - 1);
  const unsigned task = (blockIdx.x * kTileWarps + warp) >> windows.team_shift;
  const int index = task / num_strips, strip = task % num_strips;
  const bool exists = index < windows.num_pieces;
  const Piece piece = exists ? windows.pieces[index] : Piece{};
  int own_rows[kWindowRows / kWarpLanes];
  EF_UNROLL
  for (int i = 0; i < kWindowRows / kWarpLanes; ++i) {
    own_rows[i] = __ldg(windows.rows + int64_t{piece.window} * kWindowRows + i * kWarpLanes + lane);
  }
  sum_tiles<kScaled>(call, strip, piece.first_tile + member, piece.end_tile, team, memory[warp]);
  float own_scales[kWindowRows / kWarpLanes];
  EF_UNROLL
  for (int i = 0; i < kWindowRows / kWarpLanes; ++i) {
    own_scales[i] = node_scale(call.messages.dst_scale, own_rows[i], own_rows[i] != kNone);
  }
  if (team > 1) __syncthreads();
  if (!exists) return;

  // From here on, the members of a team divide the rows.
  const auto team_sum = [&](int row) {
    return add_up(team,
                  [&](int i, int half) { return memory[warp - member + i].sums[row][half][lane]; });
  };
  const auto partial = [&](int slot, int row, int half) {
    const int64_t of_row = (int64_t{slot} * num_strips + strip) * kQuadRows + row;
    return reinterpret_cast<float4*>(space.partials) + (of_row * 2 + half) * kWarpLanes + lane;
  };
  const bool is_split = piece.slots.count > 1;
  if (is_split) {
    for (int row = member; row < kQuadRows; row += team) {
      const Floats sum = team_sum(row);
      __stcg(partial(index, row, 0), {sum[0], sum[1], sum[2], sum[3]});
      __stcg(partial(index, row, 1), {sum[4], sum[5], sum[6], sum[7]});
    }
    unsigned* const counter =
        space.arrivals + (int64_t{piece.slots.first} * num_strips + strip) * kTileWarps + member;
    constexpr Layout kWarp = kWarpLayout;
    if (!arrives_last(counter, piece.slots.count, Lane(kWarp), kWarp)) return;
  }

  const Columns cols = quad_columns(call.shape, strip);
#pragma unroll 1
  for (int row = member; row < kQuadRows; row += team) {
    const int place = row * (kWarpLanes / kQuadLanes) + lane / kQuadLanes;
    const bool is_high = place >= kWarpLanes;  // the same in every lane
    const int dst = __shfl_sync(kFullMask, is_high ? own_rows[1] : own_rows[0], place);
    const float scale = __shfl_sync(kFullMask, is_high ? own_scales[1] : own_scales[0], place);
    if (dst == kNone) continue;
    Floats sum = !is_split ? team_sum(row) : add_up(piece.slots.count, [&](int i, int half) {
      return __ldcg(partial(piece.slots.first + i, row, half));
    });
    float probe = 0.0f;
    EF_UNROLL
    for (float& value : sum.values) probe += 0.0f * value, value *= 0.5f;
    if (__builtin_expect(probe != probe, false)) {
      const Rows& rows = call.by_dst;
      sum = sum_edges(rows.neighbours + rows.offsets[dst], rows.neighbours + rows.offsets[dst + 1],
                      call.messages.x, call.messages.src_scale, call.shape, strip);
    }
    write_sum(call, cols, dst, sum, scale);
  }
}

}  // namespace
}  // namespace edgefuse
