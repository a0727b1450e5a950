// Kernels that know that only the first `*count` rows of a matrix are real. Built by NVRTC, with
// STORED as the format of the features.
//
// Those that sum take a small matrix in one launch and in a fixed order: BatchNorm in training, and
// the gradients of a bias and of an embedding. They do not write the later rows of a result.
#include "compiler/formats.h"

namespace edgefuse {

// A block takes eight channels, which are one sector of a row, and keeps them in its L1 cache.
constexpr int kChannels = 8, kThreads = 1024, kRowsAtOnce = kThreads / kChannels, kInFlight = 8;

struct Matrix {
  const STORED* data;
  const int64_t* count;
  int64_t width;
};

// One thread's rows of one channel.
struct Share {
  int64_t width;
  int channel, rows;
  bool is_first;

  __device__ explicit Share(const Matrix& x)
      : width(x.width), channel(blockIdx.x * kChannels + threadIdx.x % kChannels) {
    rows = channel < width ? *x.count : 0;
    is_first = channel < width && threadIdx.x < kChannels;
  }

  // `use(place, a, b)` for each entry. A batch of loads is issued before any is used.
  template <class Use>
  __device__ void for_each(const STORED* first, const STORED* second, Use use) const {
    for (int start = threadIdx.x / kChannels; start < rows; start += kInFlight * kRowsAtOnce) {
      STORED a[kInFlight], b[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const int64_t place = min(start + k * kRowsAtOnce, rows - 1) * width + channel;
        a[k] = first[place];
        b[k] = second[place];
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const int row = start + k * kRowsAtOnce;
        if (row < rows) use(row * width + channel, widen(a[k]), widen(b[k]));
      }
    }
  }
};

// Over the block's threads of one channel, in a fixed order. All of them get it.
__device__ float channel_sum(float term) {
  __shared__ float by_warp[kThreads / 32][kChannels];
  for (int apart = kChannels; apart < 32; apart *= 2) term += __shfl_xor_sync(~0u, term, apart);
  __syncthreads();  // the previous sum has been read
  if (threadIdx.x % 32 < kChannels) by_warp[threadIdx.x / 32][threadIdx.x % kChannels] = term;
  __syncthreads();
  float sum = 0;
  for (const auto& sums : by_warp) sum += sums[threadIdx.x % kChannels];
  return sum;
}

struct ZeroPadding {
  STORED *data, *end;
  const int64_t* count;
  int64_t width;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    edgefuse_zero_padding(const ZeroPadding call) {
  const int64_t first = *call.count * call.width + blockIdx.x * kThreads + threadIdx.x;
  for (STORED* entry = call.data + first; entry < call.end; entry += gridDim.x * kThreads) {
    *entry = STORED{};
  }
}

struct SumRows {
  Matrix x;
  const int64_t* ids;  // optional: then block row r sums the rows that have the id r
  STORED* sums;
};

extern "C" __global__ void __launch_bounds__(kThreads) edgefuse_sum_rows(const SumRows call) {
  const Share share(call.x);
  constexpr int kTerms = 2 * kInFlight;
  float sum = 0;
  for (int start = threadIdx.x / kChannels; start < share.rows; start += kTerms * kRowsAtOnce) {
    float terms[kTerms];
#pragma unroll
    for (int k = 0; k < kTerms; ++k) {
      const int row = start + k * kRowsAtOnce;
      const bool counts = row < share.rows && (!call.ids || call.ids[row] == blockIdx.y);
      terms[k] = counts ? widen(call.x.data[row * share.width + share.channel]) : 0;
    }
#pragma unroll
    for (const float term : terms) sum += term;
  }
  sum = channel_sum(sum);
  if (share.is_first) call.sums[blockIdx.y * share.width + share.channel] = narrow<STORED>(sum);
}

struct Forward {
  Matrix x;
  const float *weight, *bias;         // optional
  float *running_mean, *running_var;  // optional
  STORED* out;
  float *mean, *inverse_std;
  float momentum, eps;
};

extern "C" __global__ void __launch_bounds__(kThreads) edgefuse_batch_norm(const Forward call) {
  const Share share(call.x);
  const STORED* x = call.x.data;
  float sum = 0, squares = 0;
  share.for_each(x, x, [&](int64_t, float value, float) { sum += value; });
  const float mean = channel_sum(sum) / share.rows;
  share.for_each(x, x,
                 [&](int64_t, float value, float) { squares += (value - mean) * (value - mean); });
  squares = channel_sum(squares);
  if (share.channel >= share.width) return;

  const int channel = share.channel;
  const float inverse_std = 1 / sqrtf(squares / share.rows + call.eps);
  const float scale = call.weight ? inverse_std * call.weight[channel] : inverse_std;
  const float bias = call.bias ? call.bias[channel] : 0;
  share.for_each(x, x, [&](int64_t place, float value, float) {
    call.out[place] = narrow<STORED>((value - mean) * scale + bias);
  });
  if (!share.is_first) return;
  call.mean[channel] = mean;
  call.inverse_std[channel] = inverse_std;
  if (!call.running_mean) return;
  const float kept = 1 - call.momentum, variance = squares / (share.rows - 1);
  call.running_mean[channel] = kept * call.running_mean[channel] + call.momentum * mean;
  call.running_var[channel] = kept * call.running_var[channel] + call.momentum * variance;
}

struct Backward {
  Matrix x;
  const STORED* grad;
  const float* weight;  // optional
  const float *mean, *inverse_std;
  STORED* grad_x;
  float *grad_weight, *grad_bias;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    edgefuse_batch_norm_backward(const Backward call) {
  const Share share(call.x);
  const int channel = min(share.channel, static_cast<int>(share.width) - 1);
  const float mean = call.mean[channel], inverse_std = call.inverse_std[channel];
  float of_bias = 0, of_weight = 0;
  share.for_each(call.x.data, call.grad, [&](int64_t, float value, float grad) {
    of_bias += grad;
    of_weight += grad * (value - mean);
  });
  of_bias = channel_sum(of_bias);
  of_weight = channel_sum(of_weight) * inverse_std;

  const float scale = call.weight ? inverse_std * call.weight[channel] : inverse_std;
  const float shift = of_bias / share.rows, slope = of_weight * inverse_std / share.rows;
  share.for_each(call.x.data, call.grad, [&](int64_t place, float value, float grad) {
    call.grad_x[place] = narrow<STORED>((grad - shift - (value - mean) * slope) * scale);
  });
  if (!share.is_first) return;
  call.grad_weight[channel] = of_weight;
  call.grad_bias[channel] = of_bias;
}

}  // namespace edgefuse
