// Where one problem's rows lie in the caller's arrays. Kernels read them there, and write their gradients there.
#pragma once

#include "common/formats.h"

namespace fk::FK_PATH {

// Row i of a problem is this row of its input. Without `places`, it is row i.
FK_INLINE Index place_of(const int* places, Index i) { return places ? places[i] : i; }

struct Placement {
  Layer layers[2];
  const int* places;  // (room): the rows that are kept, in their order, and then the others
  Index n, room;      // the rows that count, and all of them

  template <class Element>
  FK_INLINE const Element* input(int side, Index i) const {
    return static_cast<const Element*>(layers[side].input) + place_of(places, i) * layers[side].width;
  }

  template <class Element>
  FK_INLINE Element* gradient(int side, Index i) const {
    return static_cast<Element*>(layers[side].output) + place_of(places, i) * layers[side].width;
  }

  // For a problem that keeps too few rows. It reads rows of zeros, whose statistics and gradients are all zero.
  FK_INLINE void silence(const void* zeros, bool unbiased) {
    places = nullptr, n = least_rows(unbiased);
    for (Layer& layer : layers) layer.input = layer.input ? zeros : nullptr;
  }

  static FK_INLINE Index least_rows(bool unbiased) { return unbiased ? 4 : 2; }
};

// One side of the problem that starts at this row, where problems lie one after another.
FK_INLINE Layer layer_from(const Dependence& call, int side, Index first_row) {
  const Format format = call.format[side];
  const Index elements = first_row * call.width[side];
  return {advanced(call.input[side], format, elements),
          advanced(call.gradient[side], gradient_format(format), elements), call.width[side], format};
}

// The same for any call. It reads the host's memory.
inline Layer layer_of(const Dependence& call, int side, Index problem, Index first_row) {
  return call.layers[side] ? call.layers[side][problem] : layer_from(call, side, first_row);
}

// Writes a side's median pair as two rows of the batch. `pair` is i·n + j, or −1 for none, which gives one row twice.
FK_INLINE void write_median_pair(Index* to, Index pair, Index n, const int* places, Index first_row) {
  pair = greater<Index>(pair, 0);
  to[0] = first_row + place_of(places, pair / n), to[1] = first_row + place_of(places, pair % n);
}

}  // namespace fk::FK_PATH
