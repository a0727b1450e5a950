// The columns of a row that one lane holds, with their 16-byte loads and stores.
#pragma once

#include "cuda/lanes.cuh"

namespace edgefuse {

constexpr int kPackValues = 16 / sizeof(Element);
constexpr int kLaneValues = kLanePacks * kPackValues;

template <class T, int kCount>
struct Array {
  T values[kCount];

  __device__ T& operator[](int i) { return values[i]; }
  __device__ const T& operator[](int i) const { return values[i]; }
  // The partial results of a sum merge by addition.
  __device__ void merge(const Array& other) {
    EF_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] += other[i];
  }
};

// Values as they were loaded. They stay packed until used, which halves their registers.
template <class T, int kCount>
struct Packed {
  uint32_t words[kCount * sizeof(T) / 4];

  __device__ auto operator[](int i) const {
    if constexpr (kSame<T, int32_t>) {
      return static_cast<int32_t>(words[i]);
    } else if constexpr (kSame<T, float>) {
      return __uint_as_float(words[i]);
    } else if constexpr (kSame<T, BFloat16>) {
      return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
    } else {
      const uint16_t bits = i % 2 ? words[i / 2] >> 16 : words[i / 2];
      float value;
      asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
      return value;
    }
  }
};

// One 32-bit word of the format T, from the one or two values at `first`. The conversions are
// inline PTX, so that NVRTC needs no toolkit headers.
template <class T, class Value>
__device__ __forceinline__ uint32_t to_word(const Value* first) {
  uint32_t word;
  if constexpr (kSame<T, int32_t>) {
    word = first[0];
  } else if constexpr (kSame<T, float>) {
    word = __float_as_uint(first[0]);
  } else if constexpr (kSame<T, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first[0]), "f"(first[1]));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first[0]), "f"(first[1]));
  }
  return word;
}

__device__ inline float to_float(Element value) {
  Packed<Element, 4 / sizeof(Element)> packed{};
  memcpy(&packed, &value, sizeof(Element));
  return packed[0];
}

__device__ inline Element to_element(float value) {
  const float pair[] = {value, value};
  const uint32_t word = to_word<Element>(pair);
  Element element;
  memcpy(&element, &word, sizeof(Element));
  return element;
}

using Floats = Array<float, kLaneValues>;
using Row = Packed<Element, kLaneValues>;

// Neighbouring lanes hold neighbouring packs, so the loads of a group are coalesced.
class Columns {
 public:
  __device__ Columns(const Shape& shape, const Layout& layout, const Lane& lane, int strip)
      : shape_(shape), head_(lane.head) {
    EF_UNROLL
    for (int pack = 0; pack < kLanePacks; ++pack) {
      column_[pack] =
          (((strip * kLanePacks + pack) << layout.head_shift) + lane.in_head) * kPackValues;
      live_[pack] = lane.head < shape.heads && column_[pack] < shape.width;
    }
  }

  // Zeros where the row is not wanted or the lane is past its end.
  template <class T>
  __device__ Packed<T, kLaneValues> load(const Input<T>& input, int row, bool wanted) const {
    Packed<T, kLaneValues> result{};
    reload(result, input, row, wanted);
    return result;
  }

  // There it leaves `held` as it is, which spares a loop the zeroing of its registers.
  template <class T>
  __device__ void reload(Packed<T, kLaneValues>& held, const Input<T>& input, int row,
                         bool wanted) const {
    constexpr int kLoads = sizeof(T) / sizeof(Element);
    EF_UNROLL
    for (int pack = 0; pack < kLanePacks; ++pack) {
      const auto* source = reinterpret_cast<const uint4*>(address(input, row, pack));
      EF_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        uint32_t* words = held.words + 4 * (pack * kLoads + i);
        const uint4 before{words[0], words[1], words[2], words[3]};
        // EVOLVE-BLOCK-START load-hint for sum, extreme, attention
        // try: {__ldg | __ldcg}(
        const uint4 bits = wanted && live_[pack] ? __ldg(source + i) : before;
        // EVOLVE-BLOCK-END
        words[0] = bits.x, words[1] = bits.y, words[2] = bits.z, words[3] = bits.w;
      }
    }
  }

  template <class T>
  __device__ Floats load_floats(const Input<T>& input, int row, bool wanted) const {
    const auto packed = load(input, row, wanted);
    Floats result;
    EF_UNROLL
    for (int i = 0; i < kLaneValues; ++i) result[i] = packed[i];
    return result;
  }

  // Streaming stores, which leave the cache to the gathered rows.
  template <class T, class Value>
  __device__ void store(T* dense, int row, const Array<Value, kLaneValues>& values) const {
    constexpr int kPerWord = 4 / sizeof(T);
    EF_UNROLL
    for (int pack = 0; pack < kLanePacks; ++pack) {
      if (!live_[pack]) continue;
      uint32_t words[kPackValues / kPerWord];
      EF_UNROLL
      for (int i = 0; i < kPackValues; i += kPerWord) {
        words[i / kPerWord] = to_word<T>(&values[pack * kPackValues + i]);
      }
      T* target = strided(dense + (head_ * shape_.width + column_[pack]), row,
                          shape_.heads * shape_.width * sizeof(T));
      if (shape_.width == shape_.pitch) {
        EF_UNROLL
        for (int i = 0; i < kPackValues / kPerWord; i += 4) {
          // EVOLVE-BLOCK-START store-hint for sum, extreme, attention
          // try: {__stcs | __stcg | __stwb}(
          __stcs(reinterpret_cast<uint4*>(target) + i / 4,
                 make_uint4(words[i], words[i + 1], words[i + 2], words[i + 3]));
          // EVOLVE-BLOCK-END
        }
      } else if (shape_.width % (2 * kPerWord) ==
                 0) {  // fewer stores, since each is an L2 transaction
        EF_UNROLL
        for (int i = 0; i < kPackValues / kPerWord; i += 2) {
          if (column_[pack] + i * kPerWord >= shape_.width) break;
          reinterpret_cast<uint2*>(target)[i / 2] = make_uint2(words[i], words[i + 1]);
        }
      } else {
        EF_UNROLL
        for (int i = 0; i < kPackValues; ++i) {
          if (column_[pack] + i >= shape_.width) break;
          if (kPerWord == 1) reinterpret_cast<uint32_t*>(target)[i] = words[i / kPerWord];
          if (kPerWord == 2)
            reinterpret_cast<uint16_t*>(target)[i] = words[i / 2] >> (16 * (i % 2));
        }
      }
    }
  }

 private:
  template <class T>
  __device__ const T* address(const Input<T>& input, int row, int pack) const {
    return strided(input.data + (head_ * shape_.pitch + column_[pack]), row, input.row_bytes);
  }

  const Shape& shape_;
  int head_;
  int column_[kLanePacks];
  bool live_[kLanePacks];
};

}  // namespace edgefuse
