// Matrix products of tiles of halves by Hopper's wgmma, which reads both operands from shared
// memory. A warpgroup of four warps computes a unit of 64 rows and kN columns, 16 deep at a step.
#pragma once

#include "compiler/cuda_tile.cuh"

namespace edgefuse {

#ifdef __CUDA_ARCH__  // otherwise the tests emulate these
// Call it between writing a tile and the barrier after which it is multiplied.
EF_METHOD void publish_tiles() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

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
#define EF_WGMMA(types)                                                               \
  if constexpr (kCount == 16) {                                                       \
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32." types " {" EF_FIRST_16 \
                 "}, %16, %17, 1, 1, 1, %18, %19;"                                    \
                 : EF_SUMS_16(0)                                                      \
                 : "l"(a), "l"(b), "n"(int{kTransposeA}), "n"(int{kTransposeB}));     \
  } else {                                                                            \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." types " {" EF_FIRST_16 \
                 ", " EF_NEXT_16 "}, %32, %33, 1, 1, 1, %34, %35;"                    \
                 : EF_SUMS_16(0), EF_SUMS_16(16)                                      \
                 : "l"(a), "l"(b), "n"(int{kTransposeA}), "n"(int{kTransposeB}));     \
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

// Of an operand that starts at a multiple of eight rows, and stays within its panel.
template <class Tile>
EF_METHOD uint64_t descriptor(uint32_t row, uint32_t column) {
  constexpr uint64_t kSwizzle = 1ull << 62, kEightRows = 1024ull / 16 << 32, kUnused = 1 << 16;
  const uint32_t place = column / 64 * Tile::kPanelBytes + row * 128 + column % 64 * 2;
  return kSwizzle | kEightRows | kUnused | (shared_address(Tile::start()) + place) / 16;
}

// Where a thread's sum `k` lies in its unit.
EF_METHOD int row_in_unit(int k) {
  return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + k / 2 % 2 * 8;
}
EF_METHOD int column_in_unit(int k) { return k / 4 * 8 + threadIdx.x % 4 * 2 + k % 2; }

// The same in all lanes, which keeps the descriptors in uniform registers.
EF_METHOD int warpgroup() { return __shfl_sync(0xffffffff, threadIdx.x / 128, 0); }

// Y = X @ Matrix, or X @ Matrix.T.
template <class X, class Y, class Matrix, bool kTransposed, int kThreads, int kN>
EF_METHOD void multiply_tiles() {
  constexpr int kAcross = ceil_div(Y::kWidth, kN), kUnits = kAcross * (X::kRows / 64);
  const int group = warpgroup();
#pragma unroll
  for (int first = 0; first < kUnits; first += kThreads / 128) {
    const int unit = first + group, row = unit / kAcross * 64, column = unit % kAcross * kN;
    if (kUnits % (kThreads / 128) && unit >= kUnits) break;
    float sums[kN / 2] = {};
    begin_steps(sums);
#pragma unroll
    for (int inner = 0; inner < X::kWidth; inner += 16) {
      const uint64_t matrix =
          kTransposed ? descriptor<Matrix>(column, inner) : descriptor<Matrix>(inner, column);
      wgmma<kSame<typename X::Item, BFloat16Bits>, false, !kTransposed>(
          sums, descriptor<X>(row, inner), matrix);
    }
    end_steps(sums);
#pragma unroll
    for (int k = 0; k < kN / 2; k += 2) {
      store(Y::at(row + row_in_unit(k), column + column_in_unit(k)),
            Vector<float, 2>{{sums[k], sums[k + 1]}});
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
      const int unit = own * kGroups + group;
      if (kUnits % kGroups && unit >= kUnits) break;
      begin_steps(sums[own]);
#pragma unroll
      for (int edge = 0; edge < X::kRows; edge += 16) {
        wgmma<kSame<typename X::Item, BFloat16Bits>, true, true>(
            sums[own], descriptor<X>(edge, unit / kAcross * 64),
            descriptor<Y>(edge, unit % kAcross * kN));
      }
      end_steps(sums[own]);
    }
  }

  EF_METHOD void save(float* matrix) const {
#pragma unroll
    for (int k = 0; k < kEach * kN / 2; ++k) {
      const int unit = k / (kN / 2) * kGroups + threadIdx.x / 128, place = k % (kN / 2);
      const int row = unit / kAcross * 64 + row_in_unit(place);
      const int column = unit % kAcross * kN + column_in_unit(place);
      if (row < X::kWidth && column < Y::kWidth)
        matrix[row * Y::kWidth + column] = sums[k / (kN / 2)][place];
    }
  }
};

}  // namespace edgefuse
