// The edges that one node of a batch may draw: its row, up to its seed's time, less the excluded.
#pragma once

#include "sampling/prefix.h"

namespace edgefuse::sampling {

class Candidates {
 public:
  // `time` is optional.
  EF_STEP Candidates(const Relation& relation, int32_t node, int64_t group, const int64_t* time)
      : masses_(relation.masses), begin_(relation.offsets[node]) {
    int32_t end = relation.offsets[node + 1];
    if (time && relation.times) {
      const int64_t *times = relation.times + begin_, now = *time;
      end = begin_ + first_where(end - begin_, [&](int64_t i) { return times[i] > now; });
    }
    const auto excluded_before = [&](int32_t slot) {
      return first_where(relation.num_excluded,
                         [&](int64_t i) { return relation.excluded[i] >= (group << 32 | slot); });
    };
    const int64_t first = excluded_before(begin_);
    holes_ = relation.excluded + first, num_holes_ = excluded_before(end) - first;
    size_ = end - begin_ - num_holes_;
  }

  EF_STEP int32_t size() const { return size_; }

  EF_STEP void keep_last(int64_t count) {
    if (count < size_) skipped_ = size_ - count, size_ = count;
  }

  // Of a candidate, or for `size()` the end.
  EF_STEP int32_t slot(int32_t index) const {
    const int32_t dense = begin_ + skipped_ + index;
    return dense + first_where(num_holes_, [&](int64_t i) { return hole(i) - i > dense; });
  }

  // Rises by each candidate's weight, modulo 2^64.
  EF_STEP Word mass_before(int32_t index) const {
    const int32_t end = slot(index);
    Word mass = masses_[end];
    for (int32_t i = 0; i < num_holes_ && hole(i) < end; ++i) mass -= weight_at(hole(i));
    return mass;
  }

  EF_STEP Word weight(int32_t index) const { return weight_at(slot(index)); }

 private:
  EF_STEP int32_t hole(int64_t index) const { return static_cast<int32_t>(holes_[index]); }
  EF_STEP Word weight_at(int32_t slot) const { return masses_[slot + 1] - masses_[slot]; }

  const uint64_t* masses_;
  const int64_t* holes_;
  int32_t begin_, size_, num_holes_, skipped_ = 0;
};

}  // namespace edgefuse::sampling
