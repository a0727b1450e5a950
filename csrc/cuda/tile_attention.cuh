// Half-precision dot attention on tensor cores: FlashAttention over a window's tiles, masked by
// their bitmaps. A block takes one head of one piece, and each warp 16 of the window's rows.
//
// Tiles multiply the rows of non-neighbours too, by zero, which spreads a NaN or an infinity. They
// also keep less of a huge score. So each kernel sets a flag if that may have happened.
#pragma once

#include "cuda/tile_walk.cuh"

namespace edgefuse {
namespace {

// Up to here, rounding a score moves its weight by far less than half precision does.
constexpr float kLargestTileScore = 1024.0f;

// On an SM, which sets the register budget.
template <int kStrips>
constexpr int kResidentBlocks = kStrips == 1   ? 4
                                : kStrips == 2 ? 3
                                               : 2;

// The scale must be positive, since the maximum is taken before it.
template <int kStrips>
__global__ __launch_bounds__(kBlockThreads,
                             kResidentBlocks<kStrips>) void attend_on_tiles(Attention call,
                                                                            MergeSpace space,
                                                                            bool* is_suspect) {
  pdl_wait();
  const AttentionInputs& in = call.in;
  const TileTask task(call.windows, call.shape);
  const OwnRows<kStrips> query(in.query, call.shape, task.head, task.rows);
  const float log2_scale = in.constant * kLog2E;
  WeightedSums<kStrips> sums;
  SoftmaxState softmax[kLaneRows];
  EF_UNROLL
  for (SoftmaxState& each : softmax) each.max = -2 * kLargestTileScore;

  for_each_tile<kStrips, false>(
      task, in.key, in.value, nullptr, [&](const AttentionTile<kStrips>& tile) {
        TileScores scores = query.dots(tile.first);
        float highest[kLaneRows] = {-INFINITY, -INFINITY};
        scores.for_each([&](float& score, int j, int i) {
          if (!tile.has(j, i)) score = -INFINITY;
          highest[i / 2] = fmaxf(highest[i / 2], score);
        });
        EF_UNROLL
        for (int r = 0; r < kLaneRows; ++r) {
          sums.scale(r, softmax[r].update_max(Quad::highest(highest[r]) * in.constant));
        }
        scores.for_each([&](float& score, int, int i) {
          score = quick_exp2(fmaf(score, log2_scale, -softmax[i / 2].max * kLog2E));
          softmax[i / 2].sum += score;
        });
        sums.add(scores, tile.second);
      });

  EF_UNROLL
  for (int r = 0; r < kLaneRows; ++r) {
    softmax[r].sum = Quad::total(softmax[r].sum);
    EF_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      WeightedValues state{sums.row(strip, r), softmax[r]};
      if (!task.merge(state, strip, r, space)) continue;
      const int dst = task.rows[r];
      const bool has_edges = call.by_dst.offsets[dst] < call.by_dst.offsets[dst + 1];
      const SoftmaxStats stats = (has_edges ? state.softmax : SoftmaxState{}).finish(has_edges);
      const bool is_huge = has_edges && !(fabsf(stats.max) <= kLargestTileScore);
      if (!task.store(call.out, strip, r, state.values, stats.inverse_sum) || is_huge) {
        *is_suspect = true;
      }
      if (strip == 0 && threadIdx.x % kQuadLanes == 0) {
        *head_entry(call.stats, dst, call.shape.heads, task.head) = stats;
      }
    }
  }
}

// By destination it gives the query's gradient, and by source those of key and value. Each computes
// the weights again, so nothing is stored for each edge.
template <int kStrips, bool kIsBySource>
__global__ __launch_bounds__(kBlockThreads, kResidentBlocks<kStrips>) void backward_on_tiles(
    AttentionBackward call, const RowSummary* summaries, MergeSpace space, bool* is_suspect) {
  pdl_wait();
  const AttentionInputs& in = call.in;
  const TileTask task(kIsBySource ? call.src_windows : call.dst_windows, call.shape);
  const OwnRows<kStrips> for_score(kIsBySource ? in.key : in.query, call.shape, task.head,
                                   task.rows);
  const OwnRows<kStrips> for_weight(kIsBySource ? in.value : call.grad_out, call.shape, task.head,
                                    task.rows);
  const float log2_scale = in.constant * kLog2E;
  TileSummary own[kLaneRows] = {};
  EF_UNROLL
  for (int r = 0; r < kLaneRows; ++r) {
    if (kIsBySource || task.rows[r] == kNone) continue;
    const RowSummary summary = *head_entry(summaries, task.rows[r], call.shape.heads, task.head);
    own[r] = {summary.delta, summary.query_part};
    const bool has_edges = summary.stats.inverse_sum != 0.0f;
    if (has_edges && !(fabsf(summary.stats.max) <= kLargestTileScore)) *is_suspect = true;
  }

  WeightedSums<kStrips> of_score, of_value;
  const auto visit = [&](const AttentionTile<kStrips>& tile) {
    Array<TileSummary, 2> columns[kTileBlocks];
    EF_UNROLL
    for (int j = 0; j < kTileBlocks * kIsBySource; ++j) columns[j] = tile.summaries_of(j);
    const auto dst = [&](int j, int i) { return kIsBySource ? columns[j][i % 2] : own[i / 2]; };
    TileScores d_scores;
    d_scores.for_each([&](float& each, int j, int i) { each = -dst(j, i).delta; });
    d_scores = for_weight.dots(tile.second, d_scores);
    TileScores weights = for_score.dots(tile.first);
    weights.for_each([&](float& weight, int j, int i) {
      const float exponent = fmaf(weight, log2_scale, -dst(j, i).log2_sum);
      weight = quick_exp2(tile.has(j, i) ? exponent : -INFINITY);
      d_scores.values[j][i] *= weight;
    });
    of_score.add(d_scores, tile.first);
    if (kIsBySource) of_value.add(weights, tile.second);
  };
  for_each_tile<kStrips, kIsBySource>(task, kIsBySource ? in.query : in.key,
                                      kIsBySource ? call.grad_out : in.value, summaries, visit);

  bool is_finite = true;
  EF_UNROLL
  for (int i = 0; i < kStrips * kLaneRows; ++i) {
    const int strip = i / kLaneRows, r = i % kLaneRows;
    if constexpr (kIsBySource) {
      SourceGradients<DotScore> state{of_value.row(strip, r), of_score.row(strip, r)};
      if (!task.merge(state, strip, r, space)) continue;
      is_finite &= task.store(call.grad_key, strip, r, state.key, in.constant);
      is_finite &= task.store(call.grad_value, strip, r, state.value, 1.0f);
    } else {
      Floats state = of_score.row(strip, r);
      if (!task.merge(state, strip, r, space)) continue;
      is_finite &= task.store(call.grad_query, strip, r, state, in.constant);
    }
  }
  if (!is_finite) *is_suspect = true;
}

}  // namespace
}  // namespace edgefuse
