// Checks and allocates the tensors of a kernel call, as native/kernels.py describes them. The
// public operations give better messages first; this also guards an exported program's calls.
#pragma once

#include <string>

#include "bindings/inputs.h"

namespace edgefuse {

// The fields of `Array` in native/kernels.py, spelled as they are there.
enum class Count { num_src, num_dst, num_edges, one };
enum class Row { features, heads, weights, statistics, scalar };
enum class Type { features, float32, int32, int64 };

struct Array {
  Count count;
  Row row;
  Type type;
};

struct Output {
  Optional tensor;
  void* data = nullptr;
};

class Arrays {
 public:
  // Either plan may be absent.
  Arrays(const Tensor& features, int64_t by_dst, int64_t by_src, int64_t results)
      : features_(features),
        plan_(plan_at(by_dst ? by_dst : by_src)),
        is_transposed_(!by_dst),
        results_(results) {
    const auto sizes = features.sizes();
    if (sizes.size() != 2 && sizes.size() != 3) reject("features");
    heads_ = sizes.size() == 3 ? sizes[1] : 1, width_ = sizes.back();
  }

  bool has_values() const { return heads_ * width_ > 0; }

  void check(const char* name, const Tensor& tensor, Array array) const {
    const int64_t rows = count_of(array.count);
    const bool is_one_weight = array.row == Row::weights && tensor.dim() == 1;
    const bool fits = tensor.numel() == rows * (is_one_weight ? 1 : values_of(array.row)) &&
                      (array.count == Count::one || (tensor.dim() > 0 && tensor.size(0) == rows)) &&
                      (array.row != Row::features || tensor.sizes().back() == width_);
    if (!fits || tensor.scalar_type() != dtype_of(array.type) ||
        tensor.get_device_index() != plan_.device) {
      reject(name);
    }
  }

  void check(const char* name, const Optional& tensor, Array array) const {
    if (tensor) check(name, *tensor, array);
  }

  Output output(int index, Array array) const {
    int64_t sizes[3] = {count_of(array.count)};
    int dims = 1;
    if (features_.dim() == 3) sizes[dims++] = heads_;
    if (array.row != Row::heads) sizes[dims++] = array.row == Row::statistics ? 2 : width_;
    return allocate(index, array, sizes, dims);
  }

  // The gradient of `input`.
  Output output(int index, Array array, const Optional& input) const {
    return input ? allocate(index, array, input->sizes().data(), input->dim()) : Output{};
  }

 private:
  Output allocate(int index, Array array, const int64_t* sizes, int64_t dims) const {
    if (!(results_ >> index & 1)) return {};
    Tensor tensor = empty_beside(features_, sizes, dims, dtype_of(array.type));
    // The kernels visit rows, so they never write the places of hidden edges.
    if ((array.count == Count::num_edges && plan_.hides_edges) || !has_values()) {
      torch::stable::zero_(tensor);
    }
    return {tensor, tensor.data_ptr()};
  }

  int64_t count_of(Count count) const {
    if (count == Count::one || count == Count::num_edges) {
      return count == Count::one ? 1 : plan_.num_edges;
    }
    return (count == Count::num_dst) != is_transposed_ ? plan_.num_rows : plan_.num_columns;
  }

  int64_t values_of(Row row) const {
    if (row == Row::scalar) return 1;
    return heads_ * (row == Row::features ? width_ : row == Row::statistics ? 2 : 1);
  }

  static ScalarType dtype_of(Type type) {
    if (type == Type::int32) return ScalarType::Int;
    if (type == Type::int64) return ScalarType::Long;
    if (type == Type::float32 || sizeof(Element) == 4) return ScalarType::Float;
    return std::is_same_v<Element, Float16> ? ScalarType::Half : ScalarType::BFloat16;
  }

  [[noreturn]] static void reject(const std::string& name) {
    throw std::invalid_argument(name + " does not fit the graph's shape, dtype or device");
  }

  const Tensor& features_;
  const Plan& plan_;
  bool is_transposed_;
  int64_t results_;
  int64_t heads_, width_;
};

}  // namespace edgefuse
