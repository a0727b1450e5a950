// A matrix product in fp32 on Hopper's tensor cores, for the long, narrow products on nodes.
//
// Each float is split into three bf16 terms, which hold all of its 24 bits. Of their nine products,
// the three that are left out are below fp32's rounding. A persistent block takes tiles of the
// result, and each tile's inner dimension in chunks. While one chunk is multiplied, the next is
// split into shared memory, the one after it is loaded, and the previous tile is stored.
#pragma once

#include "compiler/cuda_wgmma.cuh"

namespace edgefuse {

// One dimension is contiguous. It, the stride and the address are multiples of four floats.
struct Operand {
  const float* data;
  int64_t stride;
  int64_t outer;  // the rows of the result for the left operand, and its columns for the right
};

// out[split] = left @ right + bias, over one split of the inner dimension.
struct Product {
  Operand left, right;
  int64_t inner;
  int64_t split_length;  // a multiple of kChunk
  const float* bias;     // optional
  float* out;
};

constexpr int kProductThreads = 256;
constexpr int kTileSide = 128, kChunk = 64, kTerms = 3;
constexpr int kTermBytes = kTileSide * kChunk * sizeof(BFloat16Bits);
constexpr int kStageBytes = 2 * kTerms * kTermBytes;
constexpr int kPasses = kTileSide * kChunk / 4 / kProductThreads;
constexpr int kThreadSums = kTileSide * kTileSide / kProductThreads, kThreadPairs = kThreadSums / 2;

// A block's place in its work. All indices fit in 31 bits.
struct Cursor {
  uint32_t task;
  int row, column, split;
  int begin, end;  // of the split
  int first;       // of the chunk

  EF_METHOD Cursor(const Product& call, uint32_t task) : task(task) {
    const uint32_t across = ceil_div<uint32_t>(call.right.outer, kTileSide);
    const uint32_t down = ceil_div<uint32_t>(call.left.outer, kTileSide);
    column = task % across * kTileSide, row = task / across % down * kTileSide;
    split = task / across / down;
    const int64_t start = split * call.split_length, stop = start + call.split_length;
    first = begin = start < call.inner ? start : call.inner;
    end = stop < call.inner ? stop : call.inner;
  }

  EF_METHOD bool exists() const { return first < end; }
  EF_METHOD bool ends_tile() const { return end - first <= kChunk; }
  EF_METHOD Cursor next(const Product& call) const {
    if (ends_tile()) return {call, task + gridDim.x};
    Cursor moved = *this;
    moved.first += kChunk;
    return moved;
  }
};

// A thread's share of one operand's chunk, on its way to shared memory. The operand is transposed
// if its outer dimension is the contiguous one.
template <bool kTransposed, int kOffset>
struct Chunk {
  static constexpr int kWidth = kTransposed ? kTileSide : kChunk;
  static constexpr int kRowThreads = kWidth / 4, kPassRows = kProductThreads / kRowThreads;
  using Terms = Tile<BFloat16Bits, kPasses * kPassRows, kWidth, kOffset>;
  Vector<float, 4> held[kPasses];

  // With zeros beyond the operand and the split.
  EF_METHOD void load_from(const Operand& operand, int outer, const Cursor& at) {
    const int own_row = threadIdx.x / kRowThreads, own_column = threadIdx.x % kRowThreads * 4;
    const int outers = operand.outer - outer, inners = at.end - at.first;
    const int rows =
        own_column < (kTransposed ? outers : inners) ? kTransposed ? inners : outers : 0;
    const float* const start = operand.data + (kTransposed ? at.first : outer) * operand.stride +
                               (kTransposed ? outer : at.first) + own_column;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = pass * kPassRows + own_row;
      held[pass] = {};
      if (row < rows) load_now(held[pass], row_at(start, row, operand.stride));
    }
  }

  EF_METHOD void split_into(int stage, int pass) const {
    char* const place = reinterpret_cast<char*>(
                            Terms::at(threadIdx.x / kRowThreads, threadIdx.x % kRowThreads * 4)) +
                        stage * kStageBytes + pass * kPassRows * 128;
    Vector<float, 4> rest = held[pass];
#pragma unroll
    for (int term = 0; term < kTerms; ++term) {
      const auto rounded = narrowed<BFloat16Bits>(rest);
      *reinterpret_cast<Vector<BFloat16Bits, 4>*>(place + term * kTermBytes) = rounded;
#pragma unroll
      for (int k = 0; k < 4; ++k) rest.values[k] -= widened(rounded, k);
    }
  }

  EF_METHOD static uint64_t descriptor(int stage, int term, int outer, int inner) {
    const Descriptor<Terms> first(kTransposed ? 0 : outer, kTransposed ? outer : 0);
    return first.moved(kTransposed ? inner : 0, kTransposed ? 0 : inner) +
           (stage * kStageBytes + term * kTermBytes) / 16;
  }

  EF_METHOD static float entry(const Operand& operand, int outer, int inner) {
    return operand
        .data[(kTransposed ? inner : outer) * operand.stride + (kTransposed ? outer : inner)];
  }
};

// A thread's entries of a tile, as wgmma lays them out: pairs of columns, in two rows.
template <class T>
struct Entries {
  int row, column;
  T* starts[2];
  int widths[2];

  EF_METHOD Entries(const Product& call, T* matrix, int64_t stride, const Cursor& at)
      : row(at.row + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4),
        column(at.column + threadIdx.x % 4 * 2) {
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      starts[k] = matrix + (row + 8 * k) * stride + column;
      widths[k] = matrix && row + 8 * k < call.left.outer ? call.right.outer - column : 0;
      keep(starts[k], widths[k]);
    }
  }

  EF_METHOD bool has(int pair) const { return pair / 2 * 8 < (pair % 2 ? widths[1] : widths[0]); }
  EF_METHOD T* at(int pair) const { return (pair % 2 ? starts[1] : starts[0]) + pair / 2 * 8; }

 private:
  // Or the compiler works them out again for every pair.
  EF_METHOD static void keep(T*& start, int& width) {
#ifdef __CUDA_ARCH__
    asm("" : "+l"(start), "+r"(width));
#endif
  }
};

EF_METHOD Entries<float> results_at(const Product& call, const Cursor& at) {
  return {call, call.out + at.split * call.left.outer * call.right.outer, call.right.outer, at};
}

EF_METHOD Entries<const float> biases_at(const Product& call, const Cursor& at) {
  return {call, call.bias, 0, at};
}

// An infinity's lower terms are NaN. So an entry that is not finite is done again, in plain fp32.
template <class Left, class Right>
EF_METHOD void multiply_plainly(const Product& call, uint32_t task) {
  const Cursor at(call, task);
  const auto results = results_at(call, at);
  const auto biases = biases_at(call, at);
#pragma unroll 1
  for (int k = 0; k < kThreadSums; ++k) {
    const int pair = k / 2;
    const int row = results.row + pair % 2 * 8, column = results.column + pair / 2 * 8 + k % 2;
    if (!results.has(pair) || ef_abs(results.at(pair)[k % 2]) < ef_infinity()) continue;
    float sum = biases.has(pair) ? biases.at(pair)[k % 2] : 0.0f;
#pragma unroll 1
    for (int inner = at.begin; inner < at.end && sum == sum; ++inner) {
      sum =
          ef_fma(Left::entry(call.left, row, inner), Right::entry(call.right, column, inner), sum);
    }
    results.at(pair)[k % 2] = sum;
  }
}

template <bool kTransposeLeft, bool kTransposeRight>
EF_METHOD void multiply(const Product& call) {
  using Left = Chunk<kTransposeLeft, 0>;
  using Right = Chunk<kTransposeRight, kTerms * kTermBytes>;
  constexpr int kSteps = kChunk / 16, kInstructions = 6 * kSteps;
  // Other work lies between the instructions: the splitting after the first ones, and then the
  // stores of the previous tile.
  constexpr int kSplitting = 2 * kPasses, kPairsEach = kThreadPairs / (kInstructions - kSplitting);
  Left left;
  Right right;
  Cursor now(call, blockIdx.x), next = now.next(call);
  const int own_rows = warpgroup() * 64;

  left.load_from(call.left, now.row, now);
  right.load_from(call.right, now.column, now);
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) left.split_into(0, pass), right.split_into(0, pass);
  publish_tiles();
  left.load_from(call.left, next.row, next);
  right.load_from(call.right, next.column, next);

  float sums[kThreadSums] = {};
  float probe = 0.0f;  // becomes NaN if a stored entry is not finite
  const auto store_pair = [&](const Entries<float>& results, int pair) {
    const Vector<float, 2> values{sums[2 * pair], sums[2 * pair + 1]};
    if (results.has(pair)) store(results.at(pair), values);
    probe = ef_fma(values.values[0] + values.values[1], 0.0f, probe);
  };
  const auto start_pair = [&](const Entries<const float>& biases, int pair) {
    Vector<float, 2> values{};
    if (biases.has(pair)) load_now(values, biases.at(pair));
    sums[2 * pair] = values.values[0], sums[2 * pair + 1] = values.values[1];
  };

  Entries<float> finished(call, nullptr, 0, now);
  bool splits_right = true;
#pragma unroll 1
  for (int stage = 0; now.exists(); stage ^= 1) {
    Cursor after = next;
    bool loads_right;
    const auto look_ahead = [&] {
      after = next.next(call);
      // A weight of up to two chunks stays where it is.
      loads_right = after.column != now.column || after.first != now.first;
    };
    // A tensor core's sum rounds towards zero. So it is trusted with one chunk, small terms first.
    const auto multiply_chunk = [&](bool starts_tile, bool splits) {
      float part[kThreadSums] = {};
      Entries<const float> biases(call, nullptr, 0, now);
      __syncthreads();
      begin_steps(part);
#pragma unroll
      for (int i = 0; i < kInstructions; ++i) {
        const int inner = i % kSteps * 16;
        const int of_left = pick<2, 0, 1, 1, 0, 0>(i / kSteps);
        const int of_right = pick<0, 2, 1, 0, 1, 0>(i / kSteps);
        wgmma<true, kTransposeLeft, kTransposeRight>(
            part, Left::descriptor(stage, of_left, own_rows, inner),
            Right::descriptor(stage, of_right, 0, inner));
        const int pass = i / 2;
        if (pass < kPasses && i % 2 == 0) left.split_into(stage ^ 1, pass);
        if (pass < kPasses && i % 2 == 1 && splits) right.split_into(stage ^ 1, pass);
        if (i == kSplitting - 1) {
          publish_tiles();  // here, where its fence has no load to wait for
          look_ahead();
          left.load_from(call.left, after.row, after);
          if (loads_right) right.load_from(call.right, after.column, after);
        }
        if (i == kSplitting && starts_tile) biases = biases_at(call, now);
        if (i >= kSplitting && starts_tile) {
#pragma unroll
          for (int k = 0; k < kPairsEach; ++k) {
            store_pair(finished, (i - kSplitting) * kPairsEach + k);
            start_pair(biases, (i - kSplitting) * kPairsEach + k);
          }
        }
      }
      finished = results_at(call, now);
      end_steps(part);
#pragma unroll
      for (int k = 0; k < kThreadSums; ++k) sums[k] += part[k];
    };
    // A copy for each case, since a branch between two wgmma instructions costs a fence.
    if (now.first == now.begin) {
      splits_right ? multiply_chunk(true, true) : multiply_chunk(true, false);
    } else {
      splits_right ? multiply_chunk(false, true) : multiply_chunk(false, false);
    }
    if (probe != probe) multiply_plainly<Left, Right>(call, now.task - gridDim.x), probe = 0.0f;
    now = next, next = after, splits_right = loads_right;
  }
#pragma unroll
  for (int pair = 0; pair < kThreadPairs; ++pair) store_pair(finished, pair);
  if (probe != probe) multiply_plainly<Left, Right>(call, now.task - gridDim.x);
}

extern "C" __global__ void __launch_bounds__(kProductThreads, 1)
    edgefuse_product(const Product call) {
  multiply<EDGEFUSE_TRANSPOSE_LEFT, EDGEFUSE_TRANSPOSE_RIGHT>(call);
}

}  // namespace edgefuse
