// Enough of CUDA to run a generated kernel on the CPU. A block's threads are fibres, and each runs
// alone until it meets a shuffle or a barrier. So a missing barrier gives a wrong result.
#pragma once

#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>

#include "compiler/formats.h"

#define __device__
#define __global__
#define __grid_constant__
#define __shared__ static
#define __forceinline__ inline
#define __launch_bounds__(...)

namespace emulation {

struct Thread {
  ucontext_t context;
  char stack[1 << 19];
  bool is_done;
  unsigned warp_barriers, block_barriers;
  double offer;
  const char* row;
  uint32_t words[6];
};
static Thread threads[1024];
static ucontext_t scheduler;
static std::function<void()> body;

}  // namespace emulation

static struct {
  unsigned x, y;
} threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

static void wait_for(const Thread& other, unsigned Thread::* barriers) {
  Thread& own = threads[threadIdx.x];
  while (other.*barriers < own.*barriers) {
    if (other.is_done) std::abort();  // it would hang
    swapcontext(&own.context, &scheduler);
  }
}

}  // namespace emulation

static void __syncwarp(uint32_t mask) {
  using namespace emulation;
  if (!(mask >> threadIdx.x % 32 & 1)) std::abort();
  ++threads[threadIdx.x].warp_barriers;
  for (int lane = 0; lane < 32; ++lane) {
    if (mask >> lane & 1) wait_for(threads[threadIdx.x / 32 * 32 + lane], &Thread::warp_barriers);
  }
}

static void __syncthreads() {
  using namespace emulation;
  ++threads[threadIdx.x].block_barriers;
  for (int other = blockDim.x; other--;) {
    if (threads[other].block_barriers < threads[threadIdx.x].block_barriers)
      wait_for(threads[other], &Thread::block_barriers);
  }
}

template <class Real>
static Real __shfl_xor_sync(uint32_t mask, Real value, int distance) {
  const int other = threadIdx.x ^ distance;
  if (!(mask >> other % 32 & 1)) std::abort();
  emulation::threads[threadIdx.x].offer = value;
  __syncwarp(mask);
  value = emulation::threads[other].offer;
  __syncwarp(mask);
  return value;
}

// The tensor cores, with the fragments that the PTX manual gives.
alignas(1024) static char dynamic_memory[1 << 18];
static char* shared_memory() { return dynamic_memory; }
static uint32_t shared_address(const void* pointer) { return (char*)pointer - dynamic_memory; }
static void copy_later(int32_t* shared, const int32_t* global) { *shared = *global; }
static void await_copies() {}
static void prefetch(const void*) {}
static void load_kept(uint32_t* words, const void* address) { std::memcpy(words, address, 16); }

template <bool kTransposed>
static void load_matrices(uint32_t* words, const void* row) {
  const int lane = threadIdx.x % 32;
  emulation::Thread* const warp = emulation::threads + threadIdx.x - lane;
  if (reinterpret_cast<uintptr_t>(row) % 16) std::abort();
  warp[lane].row = static_cast<const char*>(row);
  __syncwarp(~0u);
  for (int k = 0; k < 8; ++k) {
    const int across = lane % 4 * 2 + k % 2, down = lane / 4;
    const char* const from = warp[k / 2 * 8 + (kTransposed ? across : down)].row;
    std::memcpy(reinterpret_cast<char*>(words) + 2 * k, from + 2 * (kTransposed ? down : across),
                2);
  }
  __syncwarp(~0u);
}

static void store_matrices(void* row, const uint32_t* words) {
  const int lane = threadIdx.x % 32;
  emulation::Thread* const warp = emulation::threads + threadIdx.x - lane;
  warp[lane].row = static_cast<const char*>(row);
  __syncwarp(~0u);
  for (int k = 0; k < 4; ++k)
    std::memcpy((char*)warp[k * 8 + lane / 4].row + lane % 4 * 4, words + k, 4);
  __syncwarp(~0u);
}

// As a tensor core adds: it cuts each term off 25 bits below the largest, and then the sum.
static float truncated_sum(const double (&terms)[17]) {
  double largest = 0, sum = 0;
  for (double term : terms) largest = std::fmax(largest, std::fabs(term)), sum += term;
  if (largest == 0 || !std::isfinite(sum)) return sum;
  const double unit = std::ldexp(1, std::ilogb(largest) - 25);
  sum = 0;
  for (double term : terms) sum += std::trunc(term / unit) * unit;
  return std::fabs(float(sum)) > std::fabs(sum) ? std::nextafterf(sum, 0) : sum;
}

template <int kItemSize, bool kIsBFloat16>
static void mma(float* sums, const uint32_t* a, uint32_t b0, uint32_t b1) {
  using namespace edgefuse;
  const int lane = threadIdx.x % 32;
  emulation::Thread* const warp = emulation::threads + threadIdx.x - lane;
  std::memcpy(warp[lane].words, a, 16);
  warp[lane].words[4] = b0, warp[lane].words[5] = b1;
  __syncwarp(~0u);
  const auto item = [](uint32_t word, int half) -> double {
    const uint16_t bits = word >> 16 * half;
    if (kItemSize == 4) return half ? 0 : from_bits(word & 0xffffe000);
    return kIsBFloat16 ? widen(BFloat16Bits(bits)) : widen(Float16Bits(bits));
  };
  for (int k = 0; k < 4; ++k) {
    double terms[17] = {sums[k]};
    for (int word = 0; word < 8; ++word) {
      const uint32_t left = warp[lane / 4 * 4 + word % 4].words[word / 4 * 2 + k / 2];
      const uint32_t right = warp[(lane % 4 * 2 + k % 2) * 4 + word % 4].words[4 + word / 4];
      for (int half : {0, 1}) terms[1 + 2 * word + half] = item(left, half) * item(right, half);
    }
    sums[k] = truncated_sum(terms);
  }
  __syncwarp(~0u);
}

static void publish_tiles() {}
static void begin_steps(float*) {}
static void end_steps(float*) {}
static unsigned __shfl_sync(uint32_t, unsigned same_in_all_lanes, int) { return same_in_all_lanes; }

template <bool kIsBFloat16, bool kTransposeA, bool kTransposeB, int kCount>
static void wgmma(float (&sums)[kCount], uint64_t a, uint64_t b) {
  using namespace edgefuse;
  const auto item = [](uint64_t descriptor, bool is_transposed, int outer, int inner) -> double {
    const int row = is_transposed ? inner : outer, column = is_transposed ? outer : inner;
    const uint32_t panel = (descriptor & 0x3fff) + column / 64 * (descriptor >> 16 & 0x3fff);
    const uint32_t place = panel * 16 + row * 128 + column % 64 * 2;
    const uint16_t bits = *(uint16_t*)(dynamic_memory + (place ^ (place >> 7 & 7) << 4));
    return kIsBFloat16 ? widen(BFloat16Bits(bits)) : widen(Float16Bits(bits));
  };
  for (int k = 0; k < kCount; ++k) {
    const int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + (k & 2) * 4;
    const int column = k / 4 * 8 + threadIdx.x % 4 * 2 + k % 2;
    double terms[17] = {sums[k]};
    for (int inner = 0; inner < 16; ++inner)
      terms[1 + inner] = item(a, kTransposeA, row, inner) * item(b, kTransposeB, column, inner);
    sums[k] = truncated_sum(terms);
  }
}

// Every kernel takes one struct.
template <class Arguments>
static void emulate(void (*kernel)(Arguments), unsigned blocks, unsigned strips, unsigned count,
                    const void* call) {
  using namespace emulation;
  body = [=] { kernel(*static_cast<const Arguments*>(call)); };
  gridDim = {blocks, strips}, blockDim = {count, 1};
  for (unsigned block = 0; block < blocks * strips; ++block) {
    std::memset(dynamic_memory, 0xff, sizeof(dynamic_memory));  // NaNs
    blockIdx = {block % blocks, block / blocks};
    for (Thread* thread = threads; thread < threads + count; ++thread) {
      getcontext(&thread->context);
      thread->context.uc_stack = {thread->stack, 0, sizeof(thread->stack)};
      thread->context.uc_link = &scheduler;
      thread->is_done = false;
      thread->warp_barriers = thread->block_barriers = 0;
      makecontext(&thread->context, [] { body(), threads[threadIdx.x].is_done = true; }, 0);
    }
    for (bool is_running = true; is_running;) {
      is_running = false;
      for (unsigned thread = 0; thread < count; ++thread) {
        if (threads[thread].is_done) continue;
        threadIdx.x = thread;
        swapcontext(&scheduler, &threads[thread].context);
        is_running = true;
      }
    }
  }
}
