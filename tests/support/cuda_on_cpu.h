// Enough of CUDA to run a generated kernel on the CPU. A warp's lanes are fibres, and each runs
// alone until it meets a shuffle or a barrier. So a missing barrier gives a wrong result.
#pragma once

#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <functional>

#define __device__
#define __global__
#define __grid_constant__
#define __shared__ static
#define __forceinline__ inline
#define __launch_bounds__(...)

namespace emulation {

struct Lane {
  ucontext_t context;
  char stack[1 << 19];
  bool is_done;
  unsigned barriers;
  double offer;
};
static Lane lanes[32];
static ucontext_t scheduler;
static std::function<void()> body;

}  // namespace emulation

static struct {
  unsigned x, y;
} threadIdx, blockIdx, gridDim;

inline void __syncwarp(uint32_t mask) {
  using namespace emulation;
  Lane& own = lanes[threadIdx.x % 32];
  if (!(mask >> threadIdx.x % 32 & 1)) std::abort();
  ++own.barriers;
  for (int other = 0; other < 32; ++other) {
    while (mask >> other & 1 && lanes[other].barriers < own.barriers) {
      if (lanes[other].is_done) std::abort();  // it would hang
      swapcontext(&own.context, &scheduler);
    }
  }
}

template <class Real>
Real __shfl_xor_sync(uint32_t mask, Real value, int distance) {
  const int other = threadIdx.x % 32 ^ distance;
  if (!(mask >> other & 1)) std::abort();
  emulation::lanes[threadIdx.x % 32].offer = value;
  __syncwarp(mask);
  value = emulation::lanes[other].offer;
  __syncwarp(mask);
  return value;
}

inline void emulate(int blocks, int strips, int threads, std::function<void()> kernel) {
  using namespace emulation;
  body = kernel;
  gridDim = {unsigned(blocks), unsigned(strips)};
  for (int block = 0; block < blocks * strips; ++block) {
    blockIdx = {unsigned(block % blocks), unsigned(block / blocks)};
    for (int warp = 0; warp < threads / 32; ++warp) {
      for (Lane& lane : lanes) {
        getcontext(&lane.context);
        lane.context.uc_stack = {lane.stack, 0, sizeof(lane.stack)};
        lane.context.uc_link = &scheduler;
        lane.is_done = false;
        lane.barriers = 0;
        makecontext(&lane.context, [] { body(), lanes[threadIdx.x % 32].is_done = true; }, 0);
      }
      for (bool is_running = true; is_running;) {
        is_running = false;
        for (int lane = 0; lane < 32; ++lane) {
          if (lanes[lane].is_done) continue;
          threadIdx.x = warp * 32 + lane;
          swapcontext(&scheduler, &lanes[lane].context);
          is_running = true;
        }
      }
    }
  }
}
