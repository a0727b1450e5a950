// Online softmax (as in FlashAttention): the running maximum and sum of one row and head.
#pragma once

#include "common/portable.h"

namespace edgefuse {

constexpr float kLog2E = 1.4426950408889634f;

#ifdef __CUDACC__
// It flushes results below 1e-38.
__device__ __forceinline__ float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#endif

// exp(x) for x <= 0. NaN and -infinity behave as in exp.
EF_INLINE float exp_nonpositive(float x) {
#ifdef __CUDA_ARCH__
  return quick_exp2(x * kLog2E);
#else
  return expf(x);
#endif
}

// What a finished row keeps for the backward pass. A single log-sum-exp would lose the sum's low
// bits when the scores are large.
struct alignas(8) SoftmaxStats {
  float max;
  float inverse_sum;

  EF_INLINE float weight(float score) const { return exp_nonpositive(score - max) * inverse_sum; }
};

struct SoftmaxState {
  // Finite, so that a score of -infinity gets the weight 0 and not NaN.
  float max = -3.402823466e38f;
  float sum = 0.0f;

  // Raises the maximum to `score`, and returns the factor that rescales the accumulators.
  EF_INLINE float update_max(float score) {
    const float raised = fmaxf(max, score);
    const float factor = exp_nonpositive(max - raised);
    max = raised;
    sum *= factor;
    return factor;
  }

  // Adds a score that `update_max` has seen, and returns its unnormalised weight.
  EF_INLINE float add(float score) {
    const float weight = exp_nonpositive(score - max);
    sum += weight;
    return weight;
  }

  struct Factors {
    float own;
    float other;
  };

  // Merges the state of other edges of the row. Returns the rescale factor of each accumulator.
  EF_INLINE Factors merge(const SoftmaxState& other) {
    const float own = update_max(other.max);
    const float theirs = exp_nonpositive(other.max - max);
    sum += theirs * other.sum;
    return {own, theirs};
  }

  EF_INLINE SoftmaxStats finish(bool has_edges) const {
    return {max, has_edges ? 1.0f / sum : 0.0f};
  }
};

}  // namespace edgefuse
