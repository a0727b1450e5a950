// Exact operations on a 32-bit word of features as it was loaded: one float, or two halves at once.
#pragma once

#include "cuda/columns.cuh"

namespace edgefuse {

constexpr int kWordValues = 4 / sizeof(Element);
constexpr int kLaneWords = kLaneValues / kWordValues;
using Word = Packed<Element, kWordValues>;

// Before Hopper, a pair of bf16 has no comparison.
#if __CUDA_ARCH__ >= 900
constexpr bool kComparesPairs = kHalf;
#else
constexpr bool kComparesPairs = kSame<Element, Float16>;
#endif

// Inline PTX with the type suffix of a word between `before` and `after`.
#define EF_ON_WORDS(before, after, ...)           \
  if constexpr (kSame<Element, BFloat16>) {       \
    asm(before ".bf16x2 " after __VA_ARGS__);     \
  } else if constexpr (kSame<Element, Float16>) { \
    asm(before ".f16x2 " after __VA_ARGS__);      \
  } else {                                        \
    asm(before ".f32 " after __VA_ARGS__);        \
  }

__device__ __forceinline__ uint32_t word_of(float value) {
  const float pair[] = {value, value};
  return to_word<Element>(pair);
}

__device__ __forceinline__ uint32_t negated(uint32_t word) {
  return word ^ (kHalf ? 0x80008000 : 0x80000000);
}

// 0 * x + x.
__device__ __forceinline__ uint32_t infinity_as_nan(uint32_t word) {
  EF_ON_WORDS("fma.rn", "%0, %0, %1, %0;", : "+r"(word) : "r"(0));
  return word;
}

// NaN if either is.
template <Reduce kReduce>
__device__ __forceinline__ uint32_t extreme_of(uint32_t a, uint32_t b) {
  if constexpr (kReduce == Reduce::kMax) {
    EF_ON_WORDS("max.NaN", "%0, %0, %1;", : "+r"(a) : "r"(b));
  } else {
    EF_ON_WORDS("min.NaN", "%0, %0, %1;", : "+r"(a) : "r"(b));
  }
  return a;
}

// Whether a > b, for each value of the words.
__device__ __forceinline__ Array<bool, kWordValues> exceeds(uint32_t a, uint32_t b) {
  Array<bool, kWordValues> result;
  if constexpr (kComparesPairs) {
    int flags[2];
    EF_ON_WORDS("{.reg .pred p, q; setp.gt",
                "p|q, %2, %3; selp.s32 %0, 1, 0, p; selp.s32 %1, 1, 0, q;}", : "=r"(flags[0]),
                "=r"(flags[1]) : "r"(a), "r"(b));
    EF_UNROLL
    for (int i = 0; i < kWordValues; ++i) result[i] = flags[i];
  } else {
    EF_UNROLL
    for (int i = 0; i < kWordValues; ++i) result[i] = Word{a}[i] > Word{b}[i];
  }
  return result;
}

// The bits of `yes` for each value where a > b, and of `no` for the others.
__device__ __forceinline__ uint32_t where_exceeds(uint32_t a, uint32_t b, uint32_t yes,
                                                  uint32_t no) {
  uint32_t mask;
  if constexpr (kComparesPairs) {
    EF_ON_WORDS("set.gt.u32", "%0, %1, %2;", : "=r"(mask) : "r"(a), "r"(b));
  } else if constexpr (kHalf) {
    const auto flags = exceeds(a, b);
    mask = (flags[0] ? 0xffffu : 0) | (flags[kWordValues - 1] ? 0xffff0000u : 0);
  } else {
    // Compares and selects issue at half rate and would bound a long row. So this selects by an
    // IMAD, which runs on another pipe, with a factor of zero that the compiler cannot fold.
    const uint32_t moved = no * threadIdx.y + yes;
    return exceeds(a, b)[0] ? moved : no;
  }
  return (yes & mask) | (no & ~mask);
}

}  // namespace edgefuse
