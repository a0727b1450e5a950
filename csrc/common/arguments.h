// One struct of arguments for each kernel, with no host code. Optional arguments are null when
// absent. Per-edge arrays are in the caller's edge order.
#pragma once

#include "common/dropout.h"
#include "common/extremes.h"
#include "common/rows.h"
#include "common/softmax.h"

namespace edgefuse {

// Inputs hold each head zero-padded to `pitch` columns, so that a vector load is always aligned and
// in bounds. Outputs are dense, [rows, heads, width].
struct Shape {
  int32_t heads;
  int32_t width;
  int32_t pitch;
};

template <class T>
struct Input {
  const T* data;
  uint32_t row_bytes;

  EF_INLINE explicit operator bool() const { return data != nullptr; }
  EF_INLINE const T* at(int32_t row, int32_t column = 0) const {
    const char* first_row = reinterpret_cast<const char*>(data + column);
    return reinterpret_cast<const T*>(first_row + uint64_t{static_cast<uint32_t>(row)} * row_bytes);
  }
};

struct PadHeads {
  const void* dense;
  int64_t num_heads;  // of all rows
  int32_t width_bytes;
  int32_t pitch_bytes;
  void* padded;
};

// Narrows a contiguous COO `edge_index` to 32 bits. It synchronises the stream.
template <class Id>
struct CopyIds {
  const Id* edge_index;
  int64_t num_edges;
  int64_t num_src;
  int64_t num_dst;
  int32_t* ids;
  bool* all_in_range;  // on the host

  // Says whether the id is in range.
  EF_INLINE bool copy(int64_t index) const {
    const Id id = edge_index[index];
    ids[index] = static_cast<int32_t>(id);
    return id >= 0 && id < (index < num_edges ? num_src : num_dst);
  }
};

// The caller's [rows, columns] ids, with any strides, and the cached contiguous copy of them.
struct IdsAndCopy {
  const void* ids;
  bool is_int64;
  int64_t rows, columns;
  int64_t row_stride, column_stride;
  const int32_t* copy;

  template <class Id>
  EF_INLINE bool differ(int64_t row, int64_t column) const {
    const Id id = static_cast<const Id*>(ids)[row * row_stride + column * column_stride];
    return id != copy[row * columns + column];
  }
};

struct BuildRows {
  EdgeList edges;
  Rows rows;
  DegreeScales scales;
};

// Each node's place in an order that keeps communities together. There are edges, on one set of
// at most 2^28 nodes.
struct OrderNodes {
  Rows by_dst;
  Rows by_src;
  int32_t* ranks;
};

// Adds to `count` the distinct sources of each window of rows, for a sample of one in `one_in`.
struct CountColumns {
  Rows rows;
  const int32_t* ranks;  // optional: the order of the rows
  int32_t window_rows;
  int32_t one_in;
  uint32_t* count;
};

// Writes a plan that is load-balanced over blocks: see `Rows::spans`.
struct IntoSpans {
  Rows rows;
  const int32_t* ranks;  // optional
  int32_t num_spans;
  Item* items;
  int32_t* starts;  // [num_spans + 1]
};

// The message of edge e from j to i is
//   weight[e] * src_scale[j] * dst_scale[i] * relu(x[j] + attr[e]).
struct Messages {
  Input<Element> x;
  Input<Element> attr;
  const float* weight;  // [E, heads]
  const float* src_scale;
  const float* dst_scale;
  bool relu;
};

// All of a window's tiles, or some of a long one's.
struct Piece {
  int32_t window;
  int32_t first_tile;
  int32_t end_tile;
  Slots slots;  // the window's pieces. Split ones come first, so an index is also a slot.
};

// The adjacency matrix as tiles of 64 destinations and 32 sources. graph/windows.py builds it.
struct Windows {
  const Piece* pieces;
  const int32_t* rows;      // [windows, 64]: the destinations, and kNone after the last
  const int32_t* sources;   // [tiles, 32]; kNone for padding
  const uint64_t* bitmaps;  // [tiles, 32]: the edges, as each lane needs them for two mma steps
  int32_t num_pieces;
  int32_t num_slots;
  int32_t team_shift;  // log2 of the warps that share a piece
};

// SpMM, with sum, min or max as the reduction.
struct Aggregate {
  Rows by_dst;
  Shape shape;
  Messages messages;
  Reduce reduce;
  const float* own_offset;  // plain sums: adds (1 + *own_offset) * x[i] to row i, as GIN does
  Element* out;
  int32_t* argmax;  // min and max: the edge that gave each output; kNone in an empty row
  Windows windows;  // optional, for sums on a GPU
};

// Gradients of x and attr where they are not themselves a plain aggregation.
struct AggregateBackward {
  Rows by_src;
  Shape shape;
  Messages messages;
  Input<Element> grad_out;
  Input<int32_t> argmax;
  Element* grad_x;
  Element* grad_attr;
};

// The gradient of plain min and max: a scatter-add to the source of each argmax. No size is zero.
struct ScatterToArgmax {
  EdgeList by_dst;
  int64_t num_src;
  int64_t num_dst;
  int32_t width;
  const Element* grad_out;  // dense
  const int32_t* argmax;    // dense
  float* sums;              // on the CPU: zeros to add to
  // The rest is for the GPU alone.
  const float* weight;         // [E], optional
  int32_t most_shared_blocks;  // that may divide a column's sources, to sum them in shared memory
  Element* grad_x;
};

// SDDMM: out[e, head] = message . x_dst[i], over the columns whose argmax is e if `argmax` is
// given. This is `edge_dot`, and also the gradient of the edge weights.
struct EdgeDot {
  Rows by_dst;
  Shape shape;
  Messages messages;
  Input<Element> x_dst;
  Input<int32_t> argmax;
  float* out;
};

struct EdgeSoftmax {
  Rows by_dst;
  int32_t heads;
  const float* scores;
  float* weights;
};

struct EdgeSoftmaxBackward {
  Rows by_dst;
  int32_t heads;
  const float* weights;
  const float* grad_weights;
  float* grad_scores;
};

// See scores.h. A variant reads only the members that it has.
struct AttentionInputs {
  Input<Element> query;  // GAT may have none
  Input<Element> key;
  Input<Element> value;
  const float* query_scalar;  // [num_dst, heads]
  const float* key_scalar;    // [num_src, heads]
  Input<float> att;           // one row
  Input<float> query_att;
  Input<Element> attr;      // added to the key, and in dot attention to the value too
  const float* edge_score;  // [E, heads]
  const float* bias;        // [E, heads]
  Dropout dropout;
  float constant;  // the scale, or the negative slope
};

struct Attention {
  Rows by_dst;
  Shape shape;
  AttentionInputs in;
  Element* out;
  SoftmaxStats* stats;  // [num_dst, heads]
  float* scores;        // [E, heads], optional
  Windows windows;      // optional, for a GPU
};

struct AttentionBackward {
  Rows by_dst;
  Rows by_src;
  Shape shape;
  AttentionInputs in;
  Input<Element> out;
  Input<Element> grad_out;
  const SoftmaxStats* stats;
  const float* grad_scores;
  // Optional, for the GPU: the permutation from positions in by_dst to those in by_src.
  const int32_t* source_positions;
  // For GAT on the GPU, with no padding, this may alias grad_value, which then gets the sum.
  Element* grad_query;
  Element* grad_key;  // where the key is the value, the whole gradient goes to grad_value
  Element* grad_value;
  float* grad_query_scalar;
  float* grad_key_scalar;
  float* grad_att;
  float* grad_query_att;
  Element* grad_attr;
  float* grad_edge_score;
  float* grad_bias;
  Windows dst_windows;  // optional, for a GPU
  Windows src_windows;
};

}  // namespace edgefuse
