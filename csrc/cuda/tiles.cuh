// What the kernels on tensor cores share. They are for graphs whose nearby rows share their
// sources: a source's row is loaded once for a window of 64 destinations. The format is `Windows`
// in common/arguments.h.
#pragma once

#include "cuda/columns.cuh"

namespace edgefuse {
namespace {

constexpr int kWindowRows = 64;
constexpr int kTileSources = 32;
constexpr int kStepSources = 16;  // the depth of one mma
constexpr int kTileSteps = kTileSources / kStepSources;
constexpr int kWarpFeatures = kQuadLanes * kLaneValues;
constexpr int kTileWarps = kBlockThreads / kWarpLanes;
constexpr Layout kWarpLayout{5, 5, 1, 1};

// A quad holds a strip of `kWarpFeatures` columns.
__device__ Columns quad_columns(const Shape& shape, int strip, int head = 0) {
  constexpr Layout kQuad{2, 2, 1, 1};
  Lane lane(kQuad);
  lane.head = head;
  return {shape, kQuad, lane, strip};
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// To an address in shared memory. Writes zeros if the source is not wanted.
template <int kBytes>
__device__ __forceinline__ void copy_async(uint32_t target, const void* global, bool wanted) {
  const uint32_t bytes = wanted ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(global),
                 "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(target), "l"(global),
                 "r"(bytes), "n"(kBytes)
                 : "memory");
  }
}

__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// c += a b, for a of 16 x 16 and b of 16 x 8.
template <bool kBFloat16>
__device__ __forceinline__ void mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
#define EF_MMA(format)                                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." format "." format             \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kBFloat16) {
    EF_MMA("bf16");
  } else {
    EF_MMA("f16");
  }
#undef EF_MMA
}

}  // namespace
}  // namespace edgefuse
