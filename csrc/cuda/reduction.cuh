// A lane's running sum, or its running min or max with the edges that gave them, and how it is
// written.
#pragma once

#include "cuda/columns.cuh"

namespace edgefuse {
namespace {

using Argmax = Packed<int32_t, kLaneValues>;

template <Reduce kReduce>
struct Reduction {
  Floats best;
  Array<int32_t, kLaneValues> argmax;

  __device__ explicit Reduction(int first_edge = kNone) {
    EF_UNROLL
    for (int c = 0; c < kLaneValues; ++c) {
      best[c] = Extreme<kReduce>::kStart;
      argmax[c] = first_edge;
    }
  }
  __device__ void add(int c, float value, int edge) {
    Extreme<kReduce>::update(best[c], argmax[c], value, edge);
  }
  // `add` for a value that is not NaN. Compares and selects issue at half rate and would bound a
  // long row, so the argmax is moved by an IMAD with a factor of zero, which runs on another pipe.
  __device__ void add_non_nan(int c, float value, int edge) {
    const int zero = threadIdx.y;  // a zero that the compiler cannot fold
    const bool is_better = kReduce == Reduce::kMax ? value > best[c] : value < best[c];
    const bool replaces = is_better && edge != kNone;
    const int new_argmax = argmax[c] * zero + edge;
    best[c] = replaces ? value : best[c];
    argmax[c] = replaces ? new_argmax : argmax[c];
  }
  __device__ void merge(const Reduction& later) {
    EF_UNROLL
    for (int c = 0; c < kLaneValues; ++c) add(c, later.best[c], later.argmax[c]);
  }
};

template <>
struct Reduction<Reduce::kSum> {
  Floats sum{};

  __device__ explicit Reduction(int = kNone) {}
  __device__ void add(int c, float value, int) { sum[c] += value; }
  __device__ void merge(const Reduction& later) { sum.merge(later.sum); }
};

// Min or max of halves, two to an instruction. Each half of an argmax has a word of its own, so
// that the comparison's mask can select it.
template <Reduce kReduce>
struct PackedExtreme {
  static constexpr int kWords = kLaneValues / 2;
  Row best;
  uint32_t low[kWords], high[kWords];

  __device__ explicit PackedExtreme(int first_edge) {
    const float start[] = {Extreme<kReduce>::kStart, Extreme<kReduce>::kStart};
    EF_UNROLL
    for (int w = 0; w < kWords; ++w) {
      best.words[w] = to_word<Element>(start);
      low[w] = __byte_perm(first_edge, 0, 0x1010), high[w] = __byte_perm(first_edge, 0, 0x3232);
    }
  }

  __device__ void add(const Row& row, int edge) {
    const uint32_t its_low = __byte_perm(edge, 0, 0x1010), its_high = __byte_perm(edge, 0, 0x3232);
    EF_UNROLL
    for (int w = 0; w < kWords; ++w) {
      const uint32_t value = row.words[w], held = best.words[w];
      const uint32_t wins = kReduce == Reduce::kMax ? is_above(value, held) : is_above(held, value);
      best.words[w] = better(held, value);
      low[w] = its_low & wins | low[w] & ~wins, high[w] = its_high & wins | high[w] & ~wins;
    }
  }

  // Returns a NaN if it met one. The argmax is then wrong.
  __device__ float unpack(Reduction<kReduce>& state) const {
    bool has_nan = false;
    EF_UNROLL
    for (int c = 0; c < kLaneValues; ++c) {
      state.best[c] = best[c];
      state.argmax[c] = __byte_perm(low[c / 2], high[c / 2], c % 2 ? 0x7632 : 0x5410);
      has_nan |= best[c] != best[c];
    }
    return has_nan ? INFINITY - INFINITY : 0.0f;
  }

 private:
  // Sixteen ones for each half of `a` that is above that of `b`.
  __device__ static uint32_t is_above(uint32_t a, uint32_t b) {
    uint32_t mask;
    if constexpr (kSame<Element, Float16>) {
      asm("set.gt.u32.f16x2 %0, %1, %2;" : "=r"(mask) : "r"(a), "r"(b));
    } else {
#if __CUDA_ARCH__ >= 900
      asm("set.gt.u32.bf16x2 %0, %1, %2;" : "=r"(mask) : "r"(a), "r"(b));
#else
      const Packed<BFloat16, 2> left{a}, right{b};
      mask = (left[0] > right[0] ? 0xffffu : 0) | (left[1] > right[1] ? 0xffff0000u : 0);
#endif
    }
    return mask;
  }

  // A NaN is kept.
  __device__ static uint32_t better(uint32_t a, uint32_t b) {
#define EF_BETTER(instruction) asm(instruction " %0, %0, %1;" : "+r"(a) : "r"(b))
    constexpr bool kMax = kReduce == Reduce::kMax, kFloat16 = kSame<Element, Float16>;
    if constexpr (kMax && kFloat16) EF_BETTER("max.NaN.f16x2");
    if constexpr (kMax && !kFloat16) EF_BETTER("max.NaN.bf16x2");
    if constexpr (!kMax && kFloat16) EF_BETTER("min.NaN.f16x2");
    if constexpr (!kMax && !kFloat16) EF_BETTER("min.NaN.bf16x2");
#undef EF_BETTER
    return a;
  }
};

__device__ void write_sum(const Aggregate& call, const Columns& cols, int row, const Floats& sum,
                          float scale) {
  Floats out;
  EF_UNROLL
  for (int c = 0; c < kLaneValues; ++c) out[c] = sum[c] * scale;
  if (call.own_offset) {
    const Row own = cols.load(call.messages.x, row, true);
    const float factor = 1.0f + __ldg(call.own_offset);
    EF_UNROLL
    for (int c = 0; c < kLaneValues; ++c) out[c] += factor * own[c];
  }
  cols.store(call.out, row, out);
}

template <Reduce kReduce>
__device__ void write_row(const Aggregate& call, const Lane& lane, const Columns& cols,
                          const Reduction<kReduce>& state, float scale) {
  if constexpr (kReduce == Reduce::kSum) {
    write_sum(call, cols, lane.item.row, state.sum, scale);
  } else {
    Floats out;
    EF_UNROLL
    for (int c = 0; c < kLaneValues; ++c) out[c] = lane.length() > 0 ? state.best[c] * scale : 0.0f;
    cols.store(call.argmax, lane.item.row, state.argmax);
    cols.store(call.out, lane.item.row, out);
  }
}

}  // namespace
}  // namespace edgefuse
