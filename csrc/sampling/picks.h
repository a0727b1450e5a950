// Which of its candidates a node picks. Every random number is a hash of a key and a counter, so
// the picks are the same in any order of work, and on both devices.
#pragma once

#include "sampling/candidates.h"

namespace edgefuse::sampling {

class Picks {
 public:
  EF_STEP explicit Picks(Word key) : key_(key) {}

  EF_STEP int32_t with_replacement(int32_t turn, int32_t size) const { return below(turn, size); }

  // Pick `turn` of `count` different ones. It needs none of the others.
  EF_STEP int32_t without_replacement(int32_t turn, int32_t count, int32_t size) const {
    return count <= kLongestShuffle ? shuffled(turn, size) : permuted(turn, size);
  }

  // Each pick follows the weights of the candidates that are left. Unless `replace`, `picks` is
  // kept ascending, so that a point in the mass that is left can step over those that are gone.
  EF_STEP void by_weight(const Candidates& from, int32_t count, bool replace,
                         int32_t* picks) const {
    const Word origin = from.mass_before(0);
    const auto before = [&](int64_t index) { return from.mass_before(index) - origin; };
    Word left = before(from.size());
    for (int32_t turn = 0; turn < count; ++turn) {
      Word point = below(turn, left);
      int32_t place = replace ? turn : 0;
      while (place < turn && before(picks[place]) <= point) point += from.weight(picks[place++]);
      for (int32_t later = turn; later > place; --later) picks[later] = picks[later - 1];
      picks[place] = first_where(from.size(), [&](int64_t i) { return before(i) > point; }) - 1;
      if (!replace) left -= from.weight(picks[place]);
    }
  }

 private:
  // `shuffled` is exact, but a pick costs as many hashes as there are picks before it.
  static constexpr int32_t kLongestShuffle = 64;
  static constexpr int kFeistelRounds = 8;

  EF_STEP Word bits(Word counter) const { return hash64(key_ + counter * 0x9e3779b97f4a7c15u); }

  EF_STEP Word below(Word counter, Word size) const {
    return static_cast<unsigned __int128>(bits(counter)) * size >> 64;
  }

  // Turn t of a Fisher-Yates shuffle swaps place t with a place from t on. This follows the swaps
  // backwards, to where the element that ends up at `turn` began.
  EF_STEP int32_t shuffled(int32_t turn, int32_t size) const {
    int32_t place = turn + below(turn, size - turn);
    while (turn--) {
      const int32_t other = turn + below(turn, size - turn);
      place = other == place ? turn : place;
    }
    return place;
  }

  // A Feistel network permutes a power of four, and is applied until it lands below `size`.
  EF_STEP int32_t permuted(uint32_t place, uint32_t size) const {
    int half = 1;
    while (Word{1} << 2 * half < size) ++half;
    const uint32_t mask = (1u << half) - 1;
    do {
      for (Word round = 0; round < kFeistelRounds; ++round) {
        const uint32_t low = place & mask;
        place = low << half | (((place >> half) ^ bits(round << 32 | low)) & mask);
      }
    } while (place >= size);
    return place;
  }

  Word key_;
};

}  // namespace edgefuse::sampling
