// Matrix products of tiles by mma.sync, from compute capability 8.0 on.
//
// A step of a product is 32 bytes deep: 16 halves, or 8 floats. In words of 32 bits, the fragments
// of both then look alike. A lane is (lane / 4, lane % 4), which PTX calls its group and its place.
#pragma once

#include "compiler/cuda_tile.cuh"

namespace edgefuse {

using Words = Vector<uint32_t, 4>;

#ifdef __CUDA_ARCH__  // otherwise the tests emulate these
// It stays in L1 for longer than the rows that stream by.
EF_METHOD void load_kept(uint32_t* w, const void* address) {
  asm("ld.global.nc.L1::evict_last.v4.b32 {%0, %1, %2, %3}, [%4];"
      : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
      : "l"(address));
}

// Four 8 x 8 matrices of halves. Each lane gives the address of one of their rows.
template <bool kTransposed>
EF_METHOD void load_matrices(uint32_t* w, const void* row) {
  const uint32_t address = shared_address(row);
#define EF_LDMATRIX(form)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])                           \
               : "r"(address)                                                             \
               : "memory")
  if constexpr (kTransposed) {
    EF_LDMATRIX(".trans");
  } else {
    EF_LDMATRIX("");
  }
}

// Adds a step's product, of 16 rows and 8 columns.
template <int kItemSize, bool kIsBFloat16>
EF_METHOD void mma(float* c, const uint32_t* a, uint32_t b0, uint32_t b1) {
#define EF_MMA(form)                                                         \
  asm("mma.sync.aligned." form                                               \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kItemSize == 4) {
    EF_MMA("m16n8k8.row.col.f32.tf32.tf32");
  } else if constexpr (kIsBFloat16) {
    EF_MMA("m16n8k16.row.col.f32.bf16.bf16");
  } else {
    EF_MMA("m16n8k16.row.col.f32.f16.f16");
  }
}
#endif

// A lane's share of 16 rows of the left operand, or of 16 columns of the right one, for one step.
//
// Tensor cores have no fp32. So unless tf32 is allowed, a float is split into two tf32 numbers, and
// three products of those are as exact as one in fp32.
template <class T, bool kAllowsTf32>
struct Fragment {
  static constexpr bool kIsSplit = sizeof(T) == 4 && !kAllowsTf32;
  Words high, low;

  EF_METHOD void set(const Words& words) {
    high = words;
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const float value = from_bits(words.values[k]);
        // Rounding may turn a NaN into a zero. If the float is split, `low` is then a NaN.
        high.values[k] = (words.values[k] + 0x1000) & 0xffffe000;
        if (!kIsSplit && value != value) high.values[k] = bits_of(ef_nan());
        // A tensor core cuts off its last 13 bits. This adds half of what that loses, on average.
        low.values[k] = bits_of((value - from_bits(high.values[k])) * (1 + 0x1.7p-12f));
      }
    }
  }
};

// To a 16 x 16 block: for each half of its columns, two sums from each of two rows.
template <class T>
EF_METHOD void add_product(const Words& a, const Words& b, float (&sums)[8]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t* const pair = b.values + 2 * half;
    mma<sizeof(T), kSame<T, BFloat16Bits>>(sums + 4 * half, a.values, pair[0], pair[1]);
  }
}

// Adds the products of kSteps steps. `left(step, m)` and `right(step, n)` give their words.
//
// A tensor core's sum rounds towards zero. In fp32 it is trusted only with these few steps, and
// takes the small terms first.
template <class T, bool kAllowsTf32, int kSteps, int kTall, int kWide, class Left, class Right>
EF_METHOD void add_steps(float (&sums)[kTall][kWide][8], Left left, Right right) {
  constexpr bool kIsSplit = Fragment<T, kAllowsTf32>::kIsSplit;
  Fragment<T, kAllowsTf32> a[kSteps], b[kSteps][kWide];
#pragma unroll
  for (int k = 0; k < kSteps * kWide; ++k) b[k / kWide][k % kWide].set(right(k / kWide, k % kWide));
#pragma unroll
  for (int m = 0; m < kTall; ++m) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) a[step].set(left(step, m));
#pragma unroll
    for (int n = 0; n < kWide; ++n) {
      float part[8] = {};
#pragma unroll
      for (int step = 0; step < kSteps * kIsSplit; ++step) {
        add_product<T>(a[step].low, b[step][n].high, part);
        add_product<T>(a[step].high, b[step][n].low, part);
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        add_product<T>(a[step].high, b[step][n].high, kIsSplit ? part : sums[m][n]);
#pragma unroll
      for (int k = 0; k < 8 * kIsSplit; ++k) sums[m][n][k] += part[k];
    }
  }
}

// Puts a matrix in the order of its fragments: by block of 16 columns, step, lane and word.
// A block's columns are dealt out so that each lane's results are four in a row.
template <int kInner, int kColumns, class T, class Source>
EF_METHOD void pack_matrix(const Source* matrix, int down, int across, T* packed) {
  constexpr int kPerWord = 4 / sizeof(T), kSteps = (kInner + 15) / 16 * 2 / kPerWord;
  for (int place = blockIdx.x * blockDim.x + threadIdx.x;
       place < (kColumns + 15) / 16 * kSteps * 128 * kPerWord; place += gridDim.x * blockDim.x) {
    const int word = place / kPerWord % 4, lane = place / kPerWord / 4 % 32;
    const int step = place / kPerWord / 128 % kSteps, block = place / kPerWord / 128 / kSteps;
    const int row = (step * 8 + word % 2 * 4 + lane % 4) * kPerWord + place % kPerWord;
    const int column = block * 16 + lane / 8 * 4 + word / 2 * 2 + lane / 4 % 2;
    const bool exists = row < kInner && column < kColumns;
    packed[place] = exists ? narrow<T>(widen(matrix[row * down + column * across])) : T{};
  }
}

// Y = X @ matrix. A warp takes kTall x kWide blocks at a time, and reads the matrix from the cache.
template <class X, class Y, bool kAllowsTf32, int kThreads, int kTall, int kWide>
EF_METHOD void multiply(const Words* packed) {
  using T = typename X::Item;
  constexpr int kPerBlock = sizeof(T) / 2, kSteps = X::kBlocks * kPerBlock;
  constexpr int kAcross = Y::kBlocks / kWide, kUnits = kAcross * (X::kRows / 16 / kTall);
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int unit = threadIdx.x / 32; unit < kUnits; unit += kThreads / 32) {
    const int block = unit % kAcross * kWide, row = unit / kAcross * kTall * 16;
    const Words* const matrix = packed + block * kSteps * 32 + lane;
    float sums[kTall][kWide][8] = {};
#pragma unroll(sizeof(T) == 4 ? 2 : 8)
    for (int inner = 0; inner < X::kBlocks; ++inner) {
      const auto left = [&](int step, int m) {
        Words words;
        const int column = inner * 16 + (2 * step + lane / 16) * 16 / sizeof(T);
        load_matrices<false>(words.values, X::at(row + m * 16 + lane % 16, column));
        return words;
      };
      const auto right = [&](int step, int n) {
        Words words;
        load_kept(words.values, matrix + (n * kSteps + inner * kPerBlock + step) * 32);
        return words;
      };
      add_steps<T, kAllowsTf32, kPerBlock>(sums, left, right);
    }
#pragma unroll
    for (int k = 0; k < kTall * kWide * 2; ++k) {
      const int m = k / 2 / kWide, n = k / 2 % kWide, lower = k % 2;
      const float* const own = sums[m][n] + 2 * lower;
      store(Y::at(row + m * 16 + lower * 8 + lane / 4, (block + n) * 16 + lane % 4 * 4),
            Vector<float, 4>{{own[0], own[1], own[4], own[5]}});
    }
  }
}

// The sum of X.T @ Y over all tiles of a block. The warps form kDown rows, and share it out.
template <class X, class Y, bool kAllowsTf32, int kThreads, int kDown>
struct OuterProducts {
  using T = typename X::Item;
  static constexpr int kAcross = kThreads / 32 / kDown;
  static constexpr int kTall = ceil_div(X::kBlocks, kDown), kWide = ceil_div(Y::kBlocks, kAcross);
  float sums[kTall][kWide][8] = {};

  // They may lie past the end. The first block then stands in, and nothing is saved.
  EF_METHOD static int row_block(int m) { return threadIdx.x / 32 / kAcross * kTall + m; }
  EF_METHOD static int column_block(int n) { return threadIdx.x / 32 % kAcross * kWide + n; }

  // Of 16 features, with a step's edges as the inner dimension. In a left operand, neighbouring
  // words have other features, and in a right one other edges.
  template <class Tile, bool kIsLeft>
  EF_METHOD static Words transposed(int edge, int block) {
    const int lane = threadIdx.x % 32, first = (block < Tile::kBlocks ? block : 0) * 16;
    const auto of_edges = [](int word) { return kIsLeft ? word / 2 : word % 2; };
    const auto of_features = [](int word) { return kIsLeft ? word % 2 : word / 2; };
    Words words;
    if constexpr (sizeof(T) == 2) {
      const int row = edge + of_edges(lane / 8) * 8 + lane % 8;
      load_matrices<true>(words.values, Tile::at(row, first + of_features(lane / 8) * 8));
    } else {
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const int row = edge + lane % 4 * 2 + of_edges(k);
        words.values[k] = bits_of(*Tile::at(row, first + of_features(k) * 8 + lane / 4));
      }
    }
    return words;
  }

  EF_METHOD void add() {
    if (row_block(0) >= X::kBlocks || column_block(0) >= Y::kBlocks) return;
#pragma unroll 1
    for (int edge = 0; edge < X::kRows; edge += 16) {
      add_steps<T, kAllowsTf32, sizeof(T) / 2>(
          sums, [&](int step, int m) { return transposed<X, true>(edge + 8 * step, row_block(m)); },
          [&](int step, int n) { return transposed<Y, false>(edge + 8 * step, column_block(n)); });
    }
  }

  EF_METHOD void save(float* matrix) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int k = 0; k < kTall * kWide * 8; ++k) {
      const int m = k / 8 / kWide, n = k / 8 % kWide;
      const int row = row_block(m) * 16 + k / 2 % 2 * 8 + lane / 4;
      const int column = column_block(n) * 16 + k / 4 % 2 * 8 + lane % 4 * 2 + k % 2;
      if (row < X::kWidth && column < Y::kWidth)
        matrix[row * Y::kWidth + column] = sums[m][n][k % 8];
    }
  }
};

}  // namespace edgefuse
