// Sums of floats by atomics that give the same bits in any order, since integer addition does.
//
// It takes two passes over the terms. The first finds each sum's highest exponent, and the second
// adds the terms as 64-bit fixed-point numbers of that scale. At least 31 bits of the largest term
// are kept, so the result is closer than that of an fp32 sum.
#pragma once

#include "common/portable.h"

namespace edgefuse {

// Both arrays start as zeros. They are in shared memory if `kShared`.
template <bool kShared>
struct FixedPointSums {
  using Word = unsigned long long;
  static constexpr int kBytes = sizeof(Word) + sizeof(uint32_t);

  Word* words;
  uint32_t* exponents;
  int fraction_bits;

  // For `count` sums of at most `most_terms` terms each.
  __device__ FixedPointSums(void* memory, int64_t count, int64_t most_terms)
      : words(static_cast<Word*>(memory)), exponents(reinterpret_cast<uint32_t*>(words + count)) {
    fraction_bits = __clzll(most_terms) - 2;
  }

  __device__ void clear(int64_t sum) const { words[sum] = 0, exponents[sum] = 0; }

  __device__ void fit(int64_t sum, float term) const {
    atomicMax(exponents + sum, exponent_of(term));
  }

  __device__ void add(int64_t sum, float term) const {
    const uint32_t exponent = exponents[sum];
    uint32_t* const halves = reinterpret_cast<uint32_t*>(words + sum);
    if (exponent == kNotFinite) {
      if (!(term < INFINITY)) atomicOr(halves, kAbove);
      if (!(term > -INFINITY)) atomicOr(halves, kBelow);
      return;
    }
    const Word fixed = __float2ll_rn(ldexpf(term, shift(exponent)));
    if constexpr (kShared) {  // which has only a compare-and-swap loop for 64 bits
      const uint32_t low = fixed;
      const bool carries = low && atomicAdd(halves, low) > ~low;
      atomicAdd(halves + 1, static_cast<uint32_t>(fixed >> 32) + carries);
    } else {
      atomicAdd(words + sum, fixed);
    }
  }

  __device__ float operator[](int64_t sum) const {
    const Word word = words[sum];
    const uint32_t exponent = exponents[sum];
    if (exponent == kNotFinite) {
      return (word & kAbove ? INFINITY : 0.0f) - (word & kBelow ? INFINITY : 0.0f);
    }
    return ldexpf(__ll2float_rn(word), -shift(exponent));
  }

 private:
  // With such a term, the word only records the infinities. A NaN counts as both.
  static constexpr uint32_t kNotFinite = 255, kAbove = 1, kBelow = 2;

  __device__ static uint32_t exponent_of(float term) { return __float_as_uint(term) >> 23 & 255; }
  // Every term is below 2^(exponent - 126).
  __device__ int shift(int exponent) const { return fraction_bits + 126 - exponent; }
};

}  // namespace edgefuse
