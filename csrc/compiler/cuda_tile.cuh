// Matrices in shared memory, as tensor cores read them.
#pragma once

#include "compiler/cuda_functions.cuh"

namespace edgefuse {

#ifdef __CUDA_ARCH__  // otherwise the tests emulate these
EF_METHOD char* shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

EF_METHOD uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
#endif

// Its columns are cut into panels of 128 bytes. Within a row of a panel, the eight chunks of 16
// bytes are permuted by the row's number, so that neither rows nor columns conflict in the banks.
// That is Hopper's 128-byte swizzle.
template <class T, int kRows_, int kWidth_, int kOffset>
struct Tile {
  using Item = T;
  static constexpr int kRows = kRows_, kWidth = kWidth_;
  static constexpr int kBlocks = ceil_div(kWidth, 16);  // a product reads whole ones
  static constexpr int kPanelBytes = kRows * 128, kPanelWidth = 128 / sizeof(T);
  static constexpr int kPanels = ceil_div(kWidth, kPanelWidth);

  EF_METHOD static char* start() { return shared_memory() + kOffset; }

  EF_METHOD static T* at(uint32_t row, uint32_t column) {
    const uint32_t byte = column * sizeof(T);
    const uint32_t in_row = byte / 128 * kPanelBytes + (byte % 128 ^ row % 8 * 16);
    return reinterpret_cast<T*>(start() + row * 128 + in_row);
  }

  // What a stage's code takes for a pointer.
  struct Row {
    uint32_t row, first;
    EF_METHOD T* operator+(uint32_t column) const { return at(row, first + column); }
    EF_METHOD T& operator[](uint32_t column) const { return *at(row, first + column); }
  };

  template <int kThreads>
  EF_METHOD static void clear_padding() {
    constexpr int kSpare = kBlocks * 16 - kWidth;
    if constexpr (kSpare > 0) {
#pragma unroll 1
      for (int k = threadIdx.x; k < kRows * kSpare; k += kThreads)
        *at(k / kSpare, kWidth + k % kSpare) = T{};
    }
  }

  template <int kThreads>
  EF_METHOD static void clear_from(int row) {
    constexpr int kColumns = kBlocks * 16;
#pragma unroll 1
    for (int k = row * kColumns + threadIdx.x; k < kRows * kColumns; k += kThreads)
      *at(k / kColumns, k % kColumns) = T{};
  }

  // With zeros around a matrix of `rows` rows.
  template <int kThreads, class Source>
  EF_METHOD static void copy(const Source* matrix, int rows, int down, int across) {
    constexpr int kColumns = kPanels * kPanelWidth;
#pragma unroll 8
    for (int k = threadIdx.x; k < kRows * kColumns; k += kThreads) {
      const int row = k / kColumns, column = k % kColumns;
      const bool exists = row < rows && column < kWidth;
      *at(row, column) = narrow<T>(exists ? widen(matrix[row * down + column * across]) : 0);
    }
  }
};

}  // namespace edgefuse
