// Matrix products of tiles in shared memory, by mma.sync. They need compute capability 8.0.
//
// A step of a product is 32 bytes deep: 16 halves, or 8 floats. In words of 32 bits, the fragments
// of both then look alike. A lane is (lane / 4, lane % 4), which PTX calls its group and its place.
#pragma once

#include "compiler/cuda_functions.cuh"

namespace edgefuse {

using Words = Vector<uint32_t, 4>;

#ifdef __CUDA_ARCH__  // otherwise the tests emulate these
EF_METHOD char* shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

EF_METHOD void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// It stays in L1 for longer than the rows that stream by.
EF_METHOD void load_kept(uint32_t* w, const void* address) {
  asm("ld.global.nc.L1::evict_last.v4.b32 {%0, %1, %2, %3}, [%4];"
      : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
      : "l"(address));
}

// Four 8 x 8 matrices of halves. Each lane gives the address of one of their rows.
template <bool kTransposed>
EF_METHOD void load_matrices(uint32_t* w, const char* row) {
  const uint32_t address = __cvta_generic_to_shared(row);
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

// The rows of a tile of edges. Its width is a multiple of 16, and ends in zeros.
template <class T, int kWidth, int kOffset>
struct Tile {
  using Item = T;
  static constexpr int kBlocks = (kWidth + 15) / 16;
  static constexpr int kRowBytes = kBlocks * 16 * sizeof(T) + 16;  // to spread rows over the banks

  EF_METHOD static char* bytes(int row) { return shared_memory() + kOffset + row * kRowBytes; }
  EF_METHOD static T* at(int row) { return reinterpret_cast<T*>(bytes(row)); }

  template <int kRows, int kThreads>
  EF_METHOD static void clear_padding() {
    constexpr int kSpare = kBlocks * 16 - kWidth;
    if constexpr (kSpare > 0) {
      for (int k = threadIdx.x; k < kRows * kSpare; k += kThreads)
        at(k / kSpare)[kWidth + k % kSpare] = T{};
    }
  }

  template <int kRows, int kThreads>
  EF_METHOD static void clear_from(int row) {
    for (int k = threadIdx.x * 4; k < (kRows - row) * kRowBytes; k += kThreads * 4)
      *reinterpret_cast<uint32_t*>(bytes(row) + k) = 0;
  }
};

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
        // Rounding may turn a NaN into a zero, but then `low` is a NaN.
        const float value = from_bits(words.values[k]);
        high.values[k] = (words.values[k] + 0x1000) & 0xffffe000;
        low.values[k] = bits_of(value - from_bits(high.values[k]));
        if (!kIsSplit && value != value) high.values[k] = bits_of(ef_nan());
      }
    }
  }

  // To a 16 x 16 block: for each half of its columns, two from each of two rows.
  EF_METHOD void add_product(const Fragment& right, float (&sums)[8]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto add = [half](float* to, const Words& a, const Words& b) {
        mma<sizeof(T), kSame<T, BFloat16Bits>>(to, a.values, b.values[half], b.values[half + 2]);
      };
      if constexpr (kIsSplit) {
        float step[4] = {};  // a tensor core's own sum rounds towards zero
        add(step, low, right.high);
        add(step, high, right.low);
        add(step, high, right.high);
#pragma unroll
        for (int k = 0; k < 4; ++k) sums[4 * half + k] += step[k];
      } else {
        add(sums + 4 * half, high, right.high);
      }
    }
  }
};

// Puts a matrix in the order of its fragments: by block of 16 columns, step, lane and word.
// A block's columns are dealt out so that each lane's results are four in a row.
template <class T, int kInner, int kColumns, class Source>
EF_METHOD void pack_matrix(const Source* matrix, int down, int across, T* packed) {
  constexpr int kPerWord = 4 / sizeof(T), kSteps = (kInner + 15) / 16 * 2 / kPerWord;
  for (int place = blockIdx.x * blockDim.x + threadIdx.x;
       place < (kColumns + 15) / 16 * kSteps * 128 * kPerWord; place += gridDim.x * blockDim.x) {
    const int word = place / kPerWord % 4, lane = place / kPerWord / 4 % 32;
    const int step = place / kPerWord / 128 % kSteps, block = place / kPerWord / 128 / kSteps;
    const int row = (step * 8 + word / 2 * 4 + lane % 4) * kPerWord + place % kPerWord;
    const int column = block * 16 + lane / 8 * 4 + word % 2 * 2 + lane / 4 % 2;
    const bool exists = row < kInner && column < kColumns;
    packed[place] = exists ? narrow<T>(widen(matrix[row * down + column * across])) : T{};
  }
}

// Y = X @ matrix. A warp takes kTall x kWide blocks at a time, and reads the matrix from the cache.
template <class X, class Y, bool kAllowsTf32, int kRows, int kThreads, int kTall, int kWide>
EF_METHOD void multiply(const Words* packed) {
  using T = typename X::Item;
  constexpr int kSteps = X::kBlocks * sizeof(T) / 2, kAcross = Y::kBlocks / kWide;
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int unit = threadIdx.x / 32; unit < kAcross * (kRows / 16 / kTall); unit += kThreads / 32) {
    const int block = unit % kAcross * kWide, row = unit / kAcross * kTall * 16;
    const Words* const matrix = packed + block * kSteps * 32 + lane;
    const char* const x = X::bytes(row + lane % 16) + lane / 16 * 16;
    float sums[kTall][kWide][8] = {};
#pragma unroll(sizeof(T) == 4 ? 4 : 8)
    for (int step = 0; step < kSteps; ++step) {
      Fragment<T, kAllowsTf32> left, right[kWide];
      Words words;
#pragma unroll
      for (int n = 0; n < kWide; ++n) {
        load_kept(words.values, matrix + (n * kSteps + step) * 32);
        right[n].set(words);
      }
#pragma unroll
      for (int m = 0; m < kTall; ++m) {
        load_matrices<false>(words.values, x + m * 16 * X::kRowBytes + step * 32);
        left.set(words);
#pragma unroll
        for (int n = 0; n < kWide; ++n) left.add_product(right[n], sums[m][n]);
      }
    }
#pragma unroll
    for (int k = 0; k < kTall * kWide * 2; ++k) {
      const int m = k / 2 / kWide, n = k / 2 % kWide, lower = k % 2;
      const float* const own = sums[m][n] + 2 * lower;
      store(Y::at(row + m * 16 + lower * 8 + lane / 4) + (block + n) * 16 + lane % 4 * 4,
            Vector<float, 4>{{own[0], own[1], own[4], own[5]}});
    }
  }
}

// The sum of X.T @ Y over all tiles of a block. The warps form kDown rows, and share out its
// blocks.
template <class X, class Y, bool kAllowsTf32, int kThreads, int kDown>
struct OuterProducts {
  using T = typename X::Item;
  static constexpr int kAcross = kThreads / 32 / kDown, kStep = 32 / sizeof(T);
  static constexpr int kTall = ceil_div(X::kBlocks, kDown), kWide = ceil_div(Y::kBlocks, kAcross);
  float sums[kTall][kWide][8] = {};

  // They may lie past the end. The first block then stands in, and nothing is saved.
  EF_METHOD static int row_block(int m) { return threadIdx.x / 32 / kAcross * kTall + m; }
  EF_METHOD static int column_block(int n) { return threadIdx.x / 32 % kAcross * kWide + n; }

  // Of 16 features, with a step's edges as the inner dimension.
  template <class Tile>
  EF_METHOD static Words transposed(int edge, int block) {
    const int lane = threadIdx.x % 32, first = (block < Tile::kBlocks ? block : 0) * 16;
    Words words;
    if constexpr (sizeof(T) == 2) {
      const char* const row = Tile::bytes(edge + lane / 16 * 8 + lane % 8);
      load_matrices<true>(words.values, row + (first + lane / 8 % 2 * 8) * 2);
    } else {
#pragma unroll
      for (int k = 0; k < 4; ++k)
        words.values[k] =
            bits_of(Tile::at(edge + lane % 4 * 2 + k / 2)[first + k % 2 * 8 + lane / 4]);
    }
    return words;
  }

  template <int kRows>
  EF_METHOD void add() {
    if (row_block(0) >= X::kBlocks || column_block(0) >= Y::kBlocks) return;
#pragma unroll 2
    for (int edge = 0; edge < kRows; edge += kStep) {
      Fragment<T, kAllowsTf32> left[kTall], right;
#pragma unroll
      for (int m = 0; m < kTall; ++m) left[m].set(transposed<X>(edge, row_block(m)));
#pragma unroll
      for (int n = 0; n < kWide; ++n) {
        right.set(transposed<Y>(edge, column_block(n)));
#pragma unroll
        for (int m = 0; m < kTall; ++m) left[m].add_product(right, sums[m][n]);
      }
    }
  }

  template <int kInner, int kColumns>
  EF_METHOD void save(float* matrix) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int k = 0; k < kTall * kWide * 8; ++k) {
      const int m = k / 8 / kWide, n = k / 8 % kWide;
      const int row = row_block(m) * 16 + k / 2 % 2 * 8 + lane / 4;
      const int column = column_block(n) * 16 + k / 4 % 2 * 8 + lane % 4 * 2 + k % 2;
      if (row < kInner && column < kColumns) matrix[row * kColumns + column] = sums[m][n][k % 8];
    }
  }
};

}  // namespace edgefuse
