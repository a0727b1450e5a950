// COO to CSR by a radix sort, and the load-balancing plan, with no host synchronisation.
//
// The plan lists the chunks of hubs, then the long rows, then the short ones, to shorten a launch's
// tail. Within each part, rows stay in tiles of neighbouring ids, which keeps the graph's locality.
// Within a tile they are sorted by length, which limits divergence in a warp.
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "common/clusters.h"
#include "common/reuse.h"
#include "common/spans.h"
#include "cuda/launch.h"

namespace edgefuse {
namespace {

constexpr int kTileRows = 256;

// A number of items for each part of the plan.
struct Counts {
  uint32_t chunks;
  uint32_t long_rows;
  uint32_t short_rows;

  __device__ Counts operator+(const Counts& other) const {
    return {chunks + other.chunks, long_rows + other.long_rows, short_rows + other.short_rows};
  }
};

__device__ Counts items_of_row(int degree, int chunk) {
  if (degree > chunk) return {static_cast<uint32_t>(Split(degree, chunk).count), 0, 0};
  return degree > max(chunk / 4, 16) ? Counts{0, 1, 0} : Counts{0, 0, 1};
}

__device__ int64_t thread_index() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// Hidden edges get the key of a row past the last.
__device__ int key_of(const EdgeList& edges, int edge, int num_rows) {
  return edges.hidden(edge) ? num_rows : edges.row(edge);
}

__global__ void make_keys(EdgeList edges, int num_rows, uint32_t* keys, int32_t* ids) {
  const int64_t edge = thread_index();
  if (edge >= edges.size()) return;
  keys[edge] = key_of(edges, edge, num_rows);
  ids[edge] = edge;
}

template <class Key>
__device__ int first_position(const Key* sorted_keys, int count, uint32_t key) {
  int low = 0;
  while (low < count) {
    const int middle = low + (count - low) / 2;
    if (sorted_keys[middle] < key) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

// Writes a row's offset and scales. The row after the last has only an offset.
template <class Key>
__device__ Counts describe_row(const BuildRows& call, const Key* sorted_keys, int64_t row) {
  const Rows& rows = call.rows;
  if (row > rows.num_rows) return {};
  const int begin = first_position(sorted_keys, rows.num_edges, row);
  rows.offsets[row] = begin;
  if (row == rows.num_rows) return {};
  const int degree = first_position(sorted_keys, rows.num_edges, row + 1) - begin;
  call.scales.set(row, degree);
  return items_of_row(degree, rows.chunk);
}

// Writes a row's items, given how many come `before` it in each part. Returns their number.
__device__ Counts place_row(const Rows& rows, int row, const Counts& before, const Counts& total) {
  const int begin = rows.offsets[row], end = rows.offsets[row + 1];
  const Counts own = items_of_row(end - begin, rows.chunk);
  if (own.chunks) {
    const Split split(end - begin, rows.chunk);
    for (int i = 0; i < split.count; ++i) {
      rows.items[before.chunks + i] = split.item(row, begin, end, before.chunks, i);
    }
  } else {
    const int64_t index = own.long_rows ? before.long_rows : total.long_rows + before.short_rows;
    rows.items[total.chunks + index] = {row, begin, end, kNone};
  }
  return own;
}

__device__ void mark_unused(const Rows& rows, const Counts& total) {
  const int64_t used = int64_t{total.chunks} + total.long_rows + total.short_rows;
  const int64_t threads = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = used + thread_index(); i < rows.num_items; i += threads) {
    rows.items[i] = Item::unused();
  }
}

// Thread i serves position i and row i.
__global__ void describe_rows(BuildRows call, const uint32_t* sorted_keys, Counts* tile_counts) {
  const Rows& rows = call.rows;
  const int64_t index = thread_index();
  if (index < rows.num_edges) rows.neighbours[index] = call.edges.neighbour(rows.edges[index]);
  if (index - threadIdx.x > rows.num_rows) return;

  Counts counts = describe_row(call, sorted_keys, index);
  using BlockSum = cub::BlockReduce<Counts, kTileRows>;
  __shared__ BlockSum::TempStorage storage;
  counts = BlockSum(storage).Sum(counts);
  if (threadIdx.x == 0) tile_counts[blockIdx.x] = counts;
}

// An exclusive scan of the counts, in one block. It appends the totals.
__global__ void accumulate_tiles(Counts* tile_counts, int num_tiles) {
  using BlockScan = cub::BlockScan<Counts, kTileRows>;
  __shared__ BlockScan::TempStorage storage;
  Counts total{};
  for (int first = 0; first < num_tiles; first += kTileRows) {
    const int tile = first + threadIdx.x;
    Counts before, step;
    BlockScan(storage).ExclusiveSum(tile < num_tiles ? tile_counts[tile] : Counts{}, before, step);
    if (tile < num_tiles) tile_counts[tile] = total + before;
    total = total + step;
    __syncthreads();
  }
  if (threadIdx.x == 0) tile_counts[num_tiles] = total;
}

__global__ void place_items(Rows rows, const Counts* tile_starts) {
  const int64_t row = thread_index();
  const bool exists = row < rows.num_rows;
  const int degree = exists ? rows.offsets[row + 1] - rows.offsets[row] : 0;
  const int length = ceil_div(degree, kBatchEdges);  // rows of as many batches keep their order

  __shared__ Counts tile_items[kTileRows];
  __shared__ int tile_lengths[kTileRows];
  tile_items[threadIdx.x] = exists ? items_of_row(degree, rows.chunk) : Counts{};
  tile_lengths[threadIdx.x] = length;
  __syncthreads();
  Counts before = tile_starts[blockIdx.x];
  for (int other = 0; other < kTileRows; ++other) {
    if (tile_lengths[other] + (other < threadIdx.x) > length) before = before + tile_items[other];
  }

  const Counts total = tile_starts[gridDim.x];
  if (exists) place_row(rows, row, before, total);
  mark_unused(rows, total);
}

// A small graph is built by one block in one launch, because launch overhead dominates.
constexpr int kSmallThreads = 1024;
constexpr int kSmallEdgesPerThread = 20;
constexpr int kSmallSize = kSmallThreads * kSmallEdgesPerThread;

__global__ __launch_bounds__(kSmallThreads) void build_small_graph(BuildRows call, int key_bits) {
  using BlockSort = cub::BlockRadixSort<uint16_t, kSmallThreads, kSmallEdgesPerThread, uint16_t>;
  using BlockScan = cub::BlockScan<Counts, kSmallThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ union {
    BlockSort::TempStorage sort;
    uint16_t sorted_keys[kSmallSize];
  } shared;
  __shared__ BlockScan::TempStorage scan;
  const Rows& rows = call.rows;

  const auto key_at = [&](int edge) {
    return edge < rows.num_edges ? key_of(call.edges, edge, rows.num_rows) : rows.num_rows;
  };
  uint16_t keys[kSmallEdgesPerThread], ids[kSmallEdgesPerThread];
  EF_UNROLL
  for (int i = 0; i < kSmallEdgesPerThread; ++i) {
    ids[i] = threadIdx.x * kSmallEdgesPerThread + i;
    keys[i] = key_at(ids[i]);
  }
  // Ids that come in order, as those of PyG's `batch` do, need no sort.
  bool in_order = keys[kSmallEdgesPerThread - 1] <= key_at(ids[kSmallEdgesPerThread - 1] + 1);
  EF_UNROLL
  for (int i = 1; i < kSmallEdgesPerThread; ++i) in_order &= keys[i - 1] <= keys[i];
  if (__syncthreads_and(in_order)) {
    EF_UNROLL
    for (int i = 0; i < kSmallEdgesPerThread; ++i) {
      ids[i] = i * kSmallThreads + threadIdx.x;
      keys[i] = key_at(ids[i]);
    }
  } else {
    BlockSort(shared.sort).SortBlockedToStriped(keys, ids, 0, key_bits);
  }
  __syncthreads();
  EF_UNROLL
  for (int i = 0; i < kSmallEdgesPerThread; ++i) {
    const int position = i * kSmallThreads + threadIdx.x;
    if (position >= rows.num_edges) break;
    shared.sorted_keys[position] = keys[i];
    rows.edges[position] = ids[i];
    rows.neighbours[position] = call.edges.neighbour(ids[i]);
  }
  __syncthreads();

  const int rows_per_thread = rows.num_rows / kSmallThreads + 1;
  const int first_row = threadIdx.x * rows_per_thread;
  Counts own{}, before, total;
  for (int row = first_row; row < first_row + rows_per_thread; ++row) {
    own = own + describe_row(call, shared.sorted_keys, row);
  }
  BlockScan(scan).ExclusiveSum(own, before, total);
  __syncthreads();
  for (int row = first_row; row < min(first_row + rows_per_thread, rows.num_rows); ++row) {
    before = before + place_row(rows, row, before, total);
  }
  mark_unused(rows, total);
}

template <class Id>
__global__ void copy_ids(CopyIds<Id> call, bool* all_in_range) {
  const int64_t index = thread_index();
  if (index < 2 * call.num_edges && !call.copy(index)) *all_in_range = false;
}

constexpr int kComparedPerThread = 8;

template <class Id>
__global__ void compare_ids(IdsAndCopy array, bool* all_equal) {
  const int64_t first = int64_t{blockIdx.x} * kComparedPerThread * kTileRows + threadIdx.x;
  bool differ = false;
  EF_UNROLL
  for (int i = 0; i < kComparedPerThread; ++i) {
    // Clamped, not skipped, so that all the loads are in flight together.
    differ |= array.differ<Id>(blockIdx.y, min(first + i * kTileRows, array.columns - 1));
  }
  // A write to the host is slow, so a block makes at most one.
  if (__syncthreads_or(differ) && threadIdx.x == 0) *all_equal = false;
}

// Runs `launch(flag)`, synchronises, and says whether no kernel cleared the flag. It lies in pinned
// host memory, which saves a copy.
template <class Launch>
bool read_flag(cudaStream_t stream, Launch launch) {
  thread_local bool* flag = nullptr;
  if (!flag) check(cudaHostAlloc(&flag, sizeof(bool), cudaHostAllocPortable));
  *flag = true;
  launch(flag);
  check(cudaGetLastError());
  check(cudaStreamSynchronize(stream));
  return *flag;
}

}  // namespace

void run(const CompareIds& call, const Runtime& runtime) {
  const cudaStream_t stream = enter(runtime);
  *call.all_equal = read_flag(stream, [&](bool* flag) {
    for (const IdsAndCopy& array : call.arrays) {
      if (array.columns == 0) continue;
      const dim3 grid(ceil_div<int64_t>(array.columns, kComparedPerThread * kTileRows), array.rows);
      const auto kernel = array.is_int64 ? compare_ids<int64_t> : compare_ids<int32_t>;
      kernel<<<grid, kTileRows, 0, stream>>>(array, flag);
    }
  });
}

template <class Id>
void run(const CopyIds<Id>& call, const Runtime& runtime) {
  if (call.num_edges == 0) return;
  const cudaStream_t stream = enter(runtime);
  const int64_t blocks = ceil_div<int64_t>(2 * call.num_edges, kTileRows);
  *call.all_in_range = read_flag(
      stream, [&](bool* flag) { copy_ids<<<blocks, kTileRows, 0, stream>>>(call, flag); });
}

template void run(const CopyIds<int32_t>&, const Runtime&);
template void run(const CopyIds<int64_t>&, const Runtime&);

// Both sorts are stable, which is what makes "the first edge" and the order of sums well defined.
void run(const BuildRows& call, const Runtime& runtime) {
  const cudaStream_t stream = enter(runtime);
  const Rows& rows = call.rows;
  const int key_bits = std::bit_width(static_cast<uint32_t>(rows.num_rows) | 1);
  // In a CUDA graph a launch costs the host nothing, so more blocks pay sooner.
  cudaStreamCaptureStatus capture;
  check(cudaStreamIsCapturing(stream, &capture));
  const int small_size = capture == cudaStreamCaptureStatusNone ? kSmallSize : kSmallSize / 2;
  if (rows.num_edges <= small_size && rows.num_rows <= small_size) {
    build_small_graph<<<1, kSmallThreads, 0, stream>>>(call, key_bits);
    return check(cudaGetLastError());
  }

  const int64_t num_edges = rows.num_edges;
  const int num_tiles = rows.num_rows / kTileRows + 1;  // covers the offset after the last row
  const int edge_blocks = ceil_div(rows.num_edges, kTileRows);

  const auto scratch =
      runtime.allocate(2 * num_edges * sizeof(uint32_t) + (num_tiles + 1) * sizeof(Counts));
  auto* keys = static_cast<uint32_t*>(scratch.get());
  auto* sorted_keys = keys + num_edges;
  auto* tile_counts = reinterpret_cast<Counts*>(sorted_keys + num_edges);

  if (num_edges > 0) {
    int32_t* ids = rows.neighbours;  // free until describe_rows fills it
    make_keys<<<edge_blocks, kTileRows, 0, stream>>>(call.edges, rows.num_rows, keys, ids);
    sort_pairs(keys, ids, rows.num_edges, key_bits, sorted_keys, rows.edges, runtime);
  }
  describe_rows<<<std::max(edge_blocks, num_tiles), kTileRows, 0, stream>>>(call, sorted_keys,
                                                                            tile_counts);
  accumulate_tiles<<<1, kTileRows, 0, stream>>>(tile_counts, num_tiles);
  place_items<<<num_tiles, kTileRows, 0, stream>>>(rows, tile_counts);
  check(cudaGetLastError());
}

}  // namespace edgefuse
