// Elementwise functions for generated CPU kernels.
//
// The common ones in float have no branch and no call, so that their loops vectorise. Each gives
// the same bits in a vector as alone: the gradient of max finds its argmax by computing the
// messages again, and comparing.
#pragma once

#include "compiler/formats.h"

#define EF_METHOD EF_INLINE

namespace edgefuse {

// With bits, since a compiler turns `?:` into a branch around a load, and then cannot vectorise.
EF_INLINE float ef_select(bool condition, float chosen, float otherwise) {
  const uint32_t mask = -static_cast<uint32_t>(condition);
  return from_bits((bits_of(chosen) & mask) | (bits_of(otherwise) & ~mask));
}
EF_INLINE double ef_select(bool condition, double chosen, double otherwise) {
  return condition ? chosen : otherwise;
}

#define EF_FROM_LIBM(name, Real, builtin) \
  EF_INLINE Real ef_##name(Real x) { return __builtin_##builtin(x); }
#define EF_BOTH_FROM_LIBM(name, builtin) \
  EF_FROM_LIBM(name, float, builtin##f) EF_FROM_LIBM(name, double, builtin)
EF_BOTH_FROM_LIBM(abs, fabs)
EF_BOTH_FROM_LIBM(floor, floor)
EF_BOTH_FROM_LIBM(sqrt, sqrt)
EF_BOTH_FROM_LIBM(sin, sin)
EF_BOTH_FROM_LIBM(cos, cos)
EF_BOTH_FROM_LIBM(asin, asin)
EF_BOTH_FROM_LIBM(acos, acos)
EF_FROM_LIBM(exp, double, exp)
EF_FROM_LIBM(expm1, double, expm1)
EF_FROM_LIBM(log, double, log)
EF_FROM_LIBM(log1p, double, log1p)
EF_FROM_LIBM(tanh, double, tanh)
EF_FROM_LIBM(erf, double, erf)
EF_INLINE float ef_pow(float x, float y) { return __builtin_powf(x, y); }
EF_INLINE double ef_pow(double x, double y) { return __builtin_pow(x, y); }
EF_INLINE float ef_atan2(float y, float x) { return __builtin_atan2f(y, x); }
EF_INLINE double ef_atan2(double y, double x) { return __builtin_atan2(y, x); }

EF_INLINE float multiply_add(float a, float b, float c) {
#ifdef __FP_FAST_FMAF
  return __builtin_fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

// c0 + x * (c1 + x * (c2 + ...))
template <class... Rest>
EF_INLINE float polynomial(float x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return first;
  } else {
    return multiply_add(x, polynomial(x, rest...), first);
  }
}

constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;

// x = n ln 2 + r with |r| <= ln 2 / 2. Returns exp(r) - 1, by its Taylor series.
EF_INLINE float reduced_expm1(float x, int32_t& n) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves an integer in the low bits
  const float shifted = multiply_add(x, 1.4426950408889634f, kRounder), whole = shifted - kRounder;
  const float r = multiply_add(whole, -kLn2Low, multiply_add(whole, -kLn2High, x));
  n = static_cast<int32_t>(bits_of(shifted) - bits_of(kRounder));
  return r * polynomial(r, 1.0f, 0.5f, 1 / 6.0f, 1 / 24.0f, 1 / 120.0f, 1 / 720.0f, 1 / 5040.0f);
}

EF_INLINE float power_of_two(int32_t n) { return from_bits(static_cast<uint32_t>(n + 127) << 23); }

// A NaN passes through.
EF_INLINE float clamped(float x, float low, float high) {
  const float above = low > x ? low : x;
  return high < above ? high : above;
}

EF_INLINE float ef_exp(float x) {
  int32_t n;
  const float rest = reduced_expm1(clamped(x, -105.0f, 89.0f), n) + 1.0f;
  return rest * power_of_two(n >> 1) * power_of_two(n - (n >> 1));  // to reach 0 and infinity
}

EF_INLINE float ef_expm1(float x) {
  int32_t n;
  const float rest = reduced_expm1(clamped(x, -20.0f, 89.0f), n), half = power_of_two(n - 1);
  return 2.0f * multiply_add(half, rest, half - 0.5f);
}

EF_INLINE float ef_tanh(float x) {
  int32_t n;
  const float rest = reduced_expm1(2.0f * clamped(x, -10.0f, 10.0f), n), scale = power_of_two(n);
  const float grown = multiply_add(scale, rest, scale - 1.0f);
  return grown / (grown + 2.0f);
}

// x = 2^n m with m near 1, and log m = 2 atanh((m - 1) / (m + 1)).
EF_INLINE float ef_log(float x) {
  const bool is_subnormal = x < 0x1p-126f;
  const uint32_t bits = bits_of(is_subnormal ? x * 0x1p24f : x);
  const int32_t n = static_cast<int32_t>(bits - bits_of(0.70710678f)) >> 23;
  const float m = from_bits(bits - (static_cast<uint32_t>(n) << 23)), s = (m - 1) / (m + 1);
  const float whole = static_cast<float>(n) - (is_subnormal ? 24.0f : 0.0f);
  const float rest = s * polynomial(s * s, 2.0f, 2 / 3.0f, 2 / 5.0f, 2 / 7.0f, 2 / 9.0f);
  const float result = multiply_add(whole, kLn2High, multiply_add(whole, kLn2Low, rest));
  const float of_positive = x < ef_infinity() ? result : x;
  const float of_others = x == 0 ? -ef_infinity() : ef_nan();
  return x > 0 ? of_positive : of_others;
}

// The second term puts back what rounding 1 + x has lost.
EF_INLINE float ef_log1p(float x) {
  const float sum = 1 + x, lost = (x - (sum - 1)) / sum;
  return ef_log(sum) + (lost != lost ? 0.0f : lost);
}

// The Taylor series near 0, and Abramowitz and Stegun's formula 7.1.26 beyond.
EF_INLINE float ef_erf(float x) {
  const float size = ef_abs(x), square = x * x, t = 1 / multiply_add(0.3275911f, size, 1.0f);
  const float series = polynomial(square, 1.0f, -1 / 3.0f, 1 / 10.0f, -1 / 42.0f, 1 / 216.0f,
                                  -1 / 1320.0f, 1 / 9360.0f, -1 / 75600.0f, 1 / 685440.0f);
  const float tail =
      t * polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
  const float far = __builtin_copysignf(1 - tail * ef_exp(-square), x);
  return size < 0.9f ? 1.1283791670955126f * x * series : far;
}

// Reduces each run of kLength features. The order depends on the length alone.
template <int kCount, int kLength, class Real, class Combine>
EF_INLINE void fold(const Real* source, Real* result, Combine combine) {
  constexpr int kLanes = 8, kWhole = kLength / kLanes * kLanes;
  typedef Real Vector __attribute__((vector_size(kLanes * sizeof(Real)), aligned(4), may_alias));
  for (int run = 0; run < kCount; ++run, source += kLength) {
    Real value = source[0];
    if constexpr (kWhole > 0) {
      Vector v = *reinterpret_cast<const Vector*>(source);
      for (int f = kLanes; f < kWhole; f += kLanes)
        v = combine(v, *reinterpret_cast<const Vector*>(source + f));
      v = combine(v, Vector{v[4], v[5], v[6], v[7], v[0], v[1], v[2], v[3]});
      v = combine(v, Vector{v[2], v[3], v[0], v[1], v[6], v[7], v[4], v[5]});
      value = combine(v[0], v[1]);
    }
    for (int f = kWhole > 0 ? kWhole : 1; f < kLength; ++f) value = combine(value, source[f]);
    result[run] = value;
  }
}

template <int kCount, int kLength, class Real>
EF_INLINE void fold_sum(const Real* source, Real* result) {
  fold<kCount, kLength>(source, result, [](auto a, auto b) { return a + b; });
}

template <int kCount, int kLength, class Real>
EF_INLINE void fold_max(const Real* source, Real* result) {
  fold<kCount, kLength>(source, result, [](auto a, auto b) { return a != a ? a : a > b ? a : b; });
}

}  // namespace edgefuse

#include "compiler/composites.h"
