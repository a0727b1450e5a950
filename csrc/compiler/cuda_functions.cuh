// Vector accesses, folds and elementwise functions for generated CUDA kernels.
#pragma once

#include "compiler/formats.h"

#define EF_METHOD __device__ __forceinline__

namespace edgefuse {

#define EF_FROM_MATH(name, function)                            \
  EF_METHOD float ef_##name(float x) { return function##f(x); } \
  EF_METHOD double ef_##name(double x) { return function(x); }
EF_FROM_MATH(abs, fabs)
EF_FROM_MATH(floor, floor)
EF_FROM_MATH(sqrt, sqrt)
EF_FROM_MATH(sin, sin)
EF_FROM_MATH(cos, cos)
EF_FROM_MATH(asin, asin)
EF_FROM_MATH(acos, acos)
EF_FROM_MATH(exp, exp)
EF_FROM_MATH(expm1, expm1)
EF_FROM_MATH(log, log)
EF_FROM_MATH(log1p, log1p)
EF_FROM_MATH(tanh, tanh)
EF_FROM_MATH(erf, erf)
EF_METHOD float ef_pow(float x, float y) { return powf(x, y); }
EF_METHOD double ef_pow(double x, double y) { return pow(x, y); }
EF_METHOD float ef_atan2(float y, float x) { return atan2f(y, x); }
EF_METHOD double ef_atan2(double y, double x) { return atan2(y, x); }
EF_METHOD float ef_fma(float a, float b, float c) { return fmaf(a, b, c); }
EF_METHOD double ef_fma(double a, double b, double c) { return fma(a, b, c); }

template <class Real>
EF_METHOD Real ef_select(bool condition, Real chosen, Real otherwise) {
  return condition ? chosen : otherwise;
}

template <class Real>
EF_METHOD Real ef_rough_tanh(Real x) {
  return ef_tanh(x);
}

#if __CUDA_ARCH__ >= 750
// One instruction, and within a quarter of the rounding of a bf16 result.
EF_METHOD float ef_rough_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
#endif

#ifdef __CUDA_ARCH__
// Four instructions in the place of twenty, and within 2e-7.
EF_METHOD float ef_sigmoid(float x) {
  float power, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -1.44269504f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + power));
  return result;
}

EF_METHOD float ef_rsqrt(float x) { return rsqrtf(x); }  // as in PyTorch; it has no branch

// A third of the instructions. The polynomial is within 2e-8 of log1p, up to 1.
EF_METHOD float ef_softplus(float x) {
  constexpr float kTerms[] = {0.0197906401f, -0.0568821318f, 0.106008001f,
                              -0.15308018f,  0.196788952f,   -0.249553755f,
                              0.333302051f,  -0.499999225f,  1.0f};
  float power, sum = -0.00322716264f;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(fabsf(x) * -1.44269504f));
#pragma unroll
  for (int k = 0; k < 9; ++k) sum = fmaf(sum, power, kTerms[k]);
  return fmaf(sum, power, fmaxf(x, 0));
}

EF_METHOD float ef_maximum(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}
#endif

// One instruction. The launcher keeps a stride below 2^32 bytes.
template <class T>
EF_METHOD T* row_at(T* table, uint32_t row, uint32_t stride) {
  const uint64_t bytes = uint64_t{row} * uint32_t(stride * sizeof(T));
  return reinterpret_cast<T*>((char*)table + bytes);
}

// The launcher aligns every row to it.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T values[kCount];
};

template <int kCount, class T>
EF_METHOD Vector<T, kCount> load(const T* address) {
  return *reinterpret_cast<const Vector<T, kCount>*>(address);
}

// The same, but the compiler cannot delay it until its use.
template <class T, int kCount>
EF_METHOD void load_now(Vector<T, kCount>& vector, const T* address) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(vector) % 4 == 0) {
    constexpr int kWords = sizeof(vector) / 4;
    Vector<uint32_t, kWords> words;
    uint32_t* const w = words.values;
    if constexpr (kWords == 1) {
      asm volatile("ld.global.nc.b32 %0, [%1];" : "=r"(w[0]) : "l"(address));
    } else if constexpr (kWords == 2) {
      asm volatile("ld.global.nc.v2.b32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(address));
    } else {
#pragma unroll
      for (int k = 0; k < kWords; k += 4) {
        asm volatile("ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(w[k]), "=r"(w[k + 1]), "=r"(w[k + 2]), "=r"(w[k + 3])
                     : "l"(reinterpret_cast<const uint32_t*>(address) + k));
      }
    }
    vector = __builtin_bit_cast(Vector<T, kCount>, words);
    return;
  }
#endif
  vector = load<kCount>(address);
}

template <class T, int kCount>
EF_METHOD auto widened(const Vector<T, kCount>& vector, int step) {
  if constexpr (kSame<T, BFloat16Bits> && kCount > 1) {  // one instruction for either half
    const uint32_t pair = __builtin_bit_cast(Vector<uint32_t, kCount / 2>, vector).values[step / 2];
    return from_bits(step % 2 ? pair & 0xffff0000 : pair << 16);
  } else {
    return widen(vector.values[step]);
  }
}

template <class T, class Real, int kCount>
EF_METHOD Vector<T, kCount> narrowed(const Vector<Real, kCount>& vector) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kSame<T, BFloat16Bits> && kCount % 2 == 0) {  // one instruction for each pair
    Vector<uint32_t, kCount / 2> pairs;
#pragma unroll
    for (int k = 0; k < kCount / 2; ++k) {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;"
          : "=r"(pairs.values[k])
          : "f"(float(vector.values[2 * k + 1])), "f"(float(vector.values[2 * k])));
    }
    return __builtin_bit_cast(Vector<T, kCount>, pairs);
  }
#endif
  Vector<T, kCount> rounded;
#pragma unroll
  for (int k = 0; k < kCount; ++k) rounded.values[k] = narrow<T>(vector.values[k]);
  return rounded;
}

template <class T, class Real, int kCount>
EF_METHOD void store(T* address, const Vector<Real, kCount>& vector) {
  *reinterpret_cast<Vector<T, kCount>*>(address) = narrowed<T>(vector);
}

// An entry of a list. In an unrolled loop it is a constant, so that an array can be registers.
template <int... kEntries>
EF_METHOD constexpr int pick(int place) {
  int entry = 0, index = 0;
  ((entry = index++ == place ? kEntries : entry), ...);
  return entry;
}

struct Sum {
  template <class Real>
  EF_METHOD static Real of(Real a, Real b) {
    return a + b;
  }
};

struct Max {
  template <class Real>
  EF_METHOD static Real of(Real a, Real b) {
    return ef_maximum(a, b);
  }
};

// A power of two is reduced as a balanced tree, as shuffles do it. So the bits do not depend on
// how a kernel spreads the features over lanes.
template <class Combine, int kLength, class Real>
EF_METHOD Real fold(const Real* run) {
  if constexpr (kLength == 1) {
    return run[0];
  } else if constexpr (kLength <= 256) {
    constexpr int kHalf = kLength / 2;
    return Combine::of(fold<Combine, kHalf>(run), fold<Combine, kLength - kHalf>(run + kHalf));
  } else {
    Real value = fold<Combine, 128>(run);
    for (int f = 128; f < kLength; ++f) value = Combine::of(value, run[f]);
    return value;
  }
}

}  // namespace edgefuse

#include "compiler/composites.h"
