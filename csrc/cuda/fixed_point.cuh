// Sums of floats by atomics that give the same bits in any order, since integer addition does.
//
// It takes two passes over the terms. The first finds each sum's highest exponent, and the second
// adds the terms as fixed-point numbers of that scale. With up to a million terms, 35 bits of the
// largest are kept, and never fewer than 24.
#pragma once

#include "common/portable.h"

namespace edgefuse {

// The exponent in its low byte, and a signed sum above. It starts as zero.
struct FixedPointSum {
  unsigned long long word;

  __device__ void fit(float term) { atomicMax(halves(), __float_as_uint(term) >> 23 & kExponent); }

  template <bool kInSharedMemory>
  __device__ void add(float term, int64_t most_terms) {
    const int exponent = *static_cast<volatile uint32_t*>(halves()) & kExponent;
    if (exponent == kNotFinite) {
      if (!(term < INFINITY)) atomicOr(halves(), kAbove);
      if (!(term > -INFINITY)) atomicOr(halves(), kBelow);
      return;
    }
    const auto fixed =
        static_cast<unsigned long long>(__float2ll_rn(ldexpf(term, shift(exponent, most_terms))))
        << 8;
    if constexpr (kInSharedMemory) {  // which has only a compare-and-swap loop for 64 bits
      const uint32_t low = fixed;
      const bool carries = low && atomicAdd(halves(), low) > ~low;
      atomicAdd(halves() + 1, static_cast<uint32_t>(fixed >> 32) + carries);
    } else {
      atomicAdd(&word, fixed);
    }
  }

  __device__ float value(int64_t most_terms) const {
    const int exponent = word & kExponent;
    if (exponent == kNotFinite) {
      return (word & kAbove ? INFINITY : 0.0f) - (word & kBelow ? INFINITY : 0.0f);
    }
    return ldexpf(__ll2float_rn(static_cast<long long>(word) >> 8), -shift(exponent, most_terms));
  }

 private:
  static constexpr uint32_t kExponent = 255;
  // With such a term, the word only records the infinities. A NaN counts as both.
  static constexpr uint32_t kNotFinite = 255, kAbove = 1 << 8, kBelow = 2 << 8;

  __device__ uint32_t* halves() { return reinterpret_cast<uint32_t*>(&word); }

  // Every term is below 2^(exponent - 126), and their sum must stay below 2^55.
  __device__ static int shift(int exponent, int64_t most_terms) {
    return 55 - (64 - __clzll(most_terms)) - (exponent - 126);
  }
};

}  // namespace edgefuse
