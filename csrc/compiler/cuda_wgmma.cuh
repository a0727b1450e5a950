// Matrix products of tiles of halves by Hopper's wgmma, which reads both operands from shared
// memory. A warpgroup of four warps computes a unit of 64 rows and kN columns, 16 deep at a step.
#pragma once

#include "compiler/cuda_tile.cuh"

namespace edgefuse {

#ifdef __CUDA_ARCH__  // otherwise the tests emulate these
// Call it between writing a tile and the barrier after which it is multiplied.
EF_METHOD void publish_tiles() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Four 8 x 8 matrices of halves. Each lane gives the address of one of their rows.
EF_METHOD void store_matrices(void* row, const uint32_t* w) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
      : "memory");
}

template <int kCount>
EF_METHOD void hold(float (&sums)[kCount]) {
#pragma unroll
  for (int k = 0; k < kCount; ++k) asm volatile("" : "+f"(sums[k])::"memory");
}

template <int kCount>
EF_METHOD void begin_steps(float (&sums)[kCount]) {
  hold(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

template <int kCount>
EF_METHOD void end_steps(float (&sums)[kCount]) {
  asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 0;" ::: "memory");
  hold(sums);
}

#define EF_SUMS_4(k) "+f"(sums[k]), "+f"(sums[k + 1]), "+f"(sums[k + 2]), "+f"(sums[k + 3])
#define EF_SUMS_16(k) EF_SUMS_4(k), EF_SUMS_4(k + 4), EF_SUMS_4(k + 8), EF_SUMS_4(k + 12)
#define EF_FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define EF_NEXT_16 "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define EF_LAST_32                                                                   \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define EF_WGMMA(types)                                                                \
  if constexpr (kCount == 16) {                                                        \
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32." types " {" EF_FIRST_16  \
                 "}, %16, %17, 1, 1, 1, %18, %19;"                                     \
                 : EF_SUMS_16(0)                                                       \
                 : "l"(a), "l"(b), "n"(int{kTransposeA}), "n"(int{kTransposeB}));      \
  } else if constexpr (kCount == 64) {                                                 \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." types " {" EF_FIRST_16 \
                 ", " EF_NEXT_16 ", " EF_LAST_32 "}, %64, %65, 1, 1, 1, %66, %67;"     \
                 : EF_SUMS_16(0), EF_SUMS_16(16), EF_SUMS_16(32), EF_SUMS_16(48)       \
                 : "l"(a), "l"(b), "n"(int{kTransposeA}), "n"(int{kTransposeB}));      \
  } else {                                                                             \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." types " {" EF_FIRST_16  \
                 ", " EF_NEXT_16 "}, %32, %33, 1, 1, 1, %34, %35;"                     \
                 : EF_SUMS_16(0), EF_SUMS_16(16)                                       \
                 : "l"(a), "l"(b), "n"(int{kTransposeA}), "n"(int{kTransposeB}));      \
  }

// An operand is transposed if the inner dimension runs down its tile, and not along its rows.
template <bool kIsBFloat16, bool kTransposeA, bool kTransposeB, int kCount>
EF_METHOD void wgmma(float (&sums)[kCount], uint64_t a, uint64_t b) {
  if constexpr (kIsBFloat16) {
    EF_WGMMA("bf16.bf16")
  } else {
    EF_WGMMA("f16.f16")
  }
}
#endif

// Of an operand that starts at a multiple of eight rows. Only a transposed one may go on
// into the next panel.
template <class Tile>
struct Descriptor {
  uint32_t start;

  EF_METHOD Descriptor(uint32_t row, uint32_t column)
      : start(shared_address(Tile::start()) % (1 << 18) / 16 + offset(row, column)) {}

  EF_METHOD static uint32_t offset(uint32_t row, uint32_t column) {
    return column / 64 * (Tile::kPanelBytes / 16) + row * 8 + column % 64 / 8;
  }

  EF_METHOD uint64_t moved(uint32_t rows, uint32_t columns) const {
    constexpr uint64_t kSwizzle = 1ull << 62, kEightRows = 1024ull / 16 << 32;
    constexpr uint32_t kNextPanel = Tile::kPanelBytes / 16 << 16;
    return kSwizzle | kEightRows | (start + (offset(rows, columns) | kNextPanel));
  }
};

// The first of the 16 rows of a unit that this warp has.
EF_METHOD uint32_t row_in_unit() { return threadIdx.x % 128 / 32 * 16; }

// The same in all lanes, which keeps the descriptors in uniform registers.
EF_METHOD int warpgroup() { return __shfl_sync(0xffffffff, threadIdx.x / 128, 0); }

// Y = X @ Matrix, or X @ Matrix.T.
template <class X, class Y, class Matrix, bool kTransposed, int kThreads, int kN>
EF_METHOD void multiply_tiles() {
  using T = typename X::Item;
  constexpr int kAcross = ceil_div(Y::kWidth, kN), kUnits = kAcross * (X::kRows / 64);
  const int group = warpgroup();
#pragma unroll
  for (int done = 0; done < kUnits; done += kThreads / 128) {
    const uint32_t unit = done + group, row = unit / kAcross * 64, column = unit % kAcross * kN;
    if (kUnits % (kThreads / 128) && unit >= kUnits) break;
    const Descriptor<X> x(row, 0);
    const Descriptor<Matrix> matrix(kTransposed ? column : 0, kTransposed ? 0 : column);
    float sums[kN / 2] = {};
    begin_steps(sums);
#pragma unroll
    for (int inner = 0; inner < X::kWidth; inner += 16) {
      wgmma<kSame<T, BFloat16Bits>, false, !kTransposed>(
          sums, x.moved(0, inner), kTransposed ? matrix.moved(0, inner) : matrix.moved(inner, 0));
    }
    end_steps(sums);
#pragma unroll
    for (int block = 0; block < kN / 16; ++block) {
      Vector<float, 8> own;
#pragma unroll
      for (int k = 0; k < 8; ++k) own.values[k] = sums[8 * block + k];
      const auto words = __builtin_bit_cast(Vector<uint32_t, 4>, narrowed<T>(own));
      const uint32_t first = column + block * 16 + threadIdx.x % 32 / 16 * 8;
      store_matrices(Y::at(row + row_in_unit() + threadIdx.x % 16, first), words.values);
    }
  }
}

// The sum of X.T @ Y over all tiles of a block.
template <class X, class Y, int kThreads, int kN>
struct OuterProductsOfTiles {
  static constexpr int kAcross = ceil_div(Y::kWidth, kN), kUnits = kAcross * X::kPanels;
  static constexpr int kGroups = kThreads / 128, kEach = ceil_div(kUnits, kGroups);
  float sums[kEach][kN / 2] = {};

  EF_METHOD void add() {
    const int group = warpgroup();
#pragma unroll
    for (int own = 0; own < kEach; ++own) {
      const uint32_t unit = own * kGroups + group;
      if (kUnits % kGroups && unit >= kUnits) break;
      const Descriptor<X> x(0, unit / kAcross * 64);
      const Descriptor<Y> y(0, unit % kAcross * kN);
      begin_steps(sums[own]);
#pragma unroll
      for (int edge = 0; edge < X::kRows; edge += 16) {
        wgmma<kSame<typename X::Item, BFloat16Bits>, true, true>(sums[own], x.moved(edge, 0),
                                                                 y.moved(edge, 0));
      }
      end_steps(sums[own]);
    }
  }

  EF_METHOD void save(float* matrix) const {
#pragma unroll
    for (int k = 0; k < kEach * kN / 2; ++k) {
      const int unit = k / (kN / 2) * kGroups + threadIdx.x / 128, place = k % (kN / 2);
      const int row =
          unit / kAcross * 64 + row_in_unit() + threadIdx.x % 32 / 4 + place / 2 % 2 * 8;
      const int column = unit % kAcross * kN + place / 4 * 8 + threadIdx.x % 4 * 2 + place % 2;
      if (row < X::kWidth && column < Y::kWidth)
        matrix[row * Y::kWidth + column] = sums[k / (kN / 2)][place];
    }
  }
};

}  // namespace edgefuse
