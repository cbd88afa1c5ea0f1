// One side of one problem. Its format is a type, so that a loop's loads have no branch between them.
#pragma once

#include "common/samples.h"
#include "cuda/halves.cuh"
#include "cuda/plan.cuh"

namespace fk::FK_PATH {

template <class T>
using Columns = Pack<T, kColumnPack>;

// Whether a caller's matrix can be moved in packs. It need not be.
template <class Element>
FK_DEVICE bool has_whole_packs(const Element* matrix, Index width) {
  return reinterpret_cast<std::uintptr_t>(matrix) % 16 == 0 && width % kColumnPack == 0;
}

template <class T, class Element>
struct Input {
  const Element* data;
  const int* places;  // as in Placement
  const T* centre;    // padded with zeros to whole packs
  Index n, width;
  T prescale;

  FK_DEVICE const Element* row(Index i) const { return data + place_of(places, i) * width; }
  FK_DEVICE T at(Index i, Index k) const { return widened(row(i)[k]); }
  FK_DEVICE T centred(Index i, Index k) const { return (at(i, k) - centre[k]) * prescale; }

  // x · prescale, which is exact. Deviations are of order one, so only a constant column can reach the limit.
  FK_DEVICE T scaled(T value) const { return std::fmin(std::fmax(value * prescale, -Real<T>::kHuge), Real<T>::kHuge); }

  // Row i from column k on, with zeros past its end.
  template <bool kWholePacks>
  FK_DEVICE Columns<T> columns(Index i, Index k) const {
    Columns<Element> raw{};
    const Element* from = row(i) + k;
    if constexpr (kWholePacks) raw = Columns<Element>::from(from);
    Columns<T> values;
#pragma unroll
    for (int c = 0; c < kColumnPack; ++c) {
      if (!kWholePacks && k + c < width) raw.at[c] = from[c];
      values.at[c] = widened(raw.at[c]);
    }
    return values;
  }

  // These two are for a whole warp. The distance comes from the rows' difference, so it loses no digits.
  FK_DEVICE T distance(Pair pair) const {
    const Element *first = row(pair.i), *second = row(pair.j);
    T sum = 0;
    for (Index k = lane(); k < width; k += kWarp) {
      const T difference = (widened(first[k]) - widened(second[k])) * prescale;
      sum += difference * difference;
    }
    return sum_lanes(sum);
  }
  FK_DEVICE T dot(Pair pair) const {
    T sum = 0;
    for (Index k = lane(); k < width; k += kWarp) sum += centred(pair.i, k) * centred(pair.j, k);
    return sum_lanes(sum);
  }
};

// Stores a pack in a caller's format. Unless kWholePacks, only `count` of its columns exist.
template <bool kWholePacks, class Element, class T>
FK_DEVICE void store_columns(Element* to, Columns<T> values, Index count) {
  Columns<Element> narrow;
#pragma unroll
  for (int c = 0; c < kColumnPack; ++c) {
    if constexpr (std::is_same_v<Element, BFloat16>)
      narrow.at[c] = nearest_bfloat16(values.at[c]);
    else
      narrow.at[c] = values.at[c];
    if (!kWholePacks && c < count) to[c] = narrow.at[c];
  }
  if (kWholePacks) narrow.store(to);
}

// The threads that go along one row together: a warp, or for a very wide row the whole block.
struct RowTeam {
  int size, rank, row;

  static FK_INLINE int size_for(Index width) { return width > 4096 ? kThreads : kWarp; }
  static Index blocks(Index rows, Index width) { return width ? blocks_of(rows, kThreads / size_for(width)) : 0; }

  FK_DEVICE explicit RowTeam(Index width)
      : size(size_for(width)),
        rank(thread() & (size - 1)),
        row(static_cast<int>(size == kWarp ? blockIdx.x * kWarps + warp() : blockIdx.x)) {}

  // body(the first column of a pack, `whole_packs` as a compile-time constant), for this thread's packs.
  template <class Body>
  FK_DEVICE void each_pack(Index width, bool whole_packs, Body body) const {
    if (whole_packs) {
#pragma unroll 4
      for (Index k = rank * kColumnPack; k < width; k += size * kColumnPack) body(k, std::true_type{});
    } else {
#pragma unroll 1
      for (Index k = rank * kColumnPack; k < width; k += size * kColumnPack) body(k, std::false_type{});
    }
  }

  template <class Join, class Number>
  FK_DEVICE Number join(Number value) const {
    return size == kWarp ? join_lanes<Join>(value) : join_block<Join>(value);
  }
};

// Part of a Source: 64 of an input's rows if kByRow, and otherwise 64 of its columns. Those past the end repeat the
// last.
template <bool kByRow, class T, class Element>
struct InputLines {
  static constexpr bool kAlongDepth = kByRow;
  Input<T, Element> x;
  int first, last;

  FK_DEVICE InputLines(const Input<T, Element>& x, Index first)
      : x(x), first(static_cast<int>(first)), last(last_line(first, kByRow ? x.n : x.width)) {}

  FK_DEVICE int locate(int line) const {
    const int number = first + lesser(line, last);
    return kByRow ? static_cast<int>(place_of(x.places, number)) : number;
  }
  FK_DEVICE Element element(int located, Index k) const {
    return kByRow ? x.data[located * x.width + k] : x.row(k)[located];
  }
};

// A Source of rows of (x − centre) · prescale.
template <class T, class Element>
struct CentredRows : InputLines<true, T, Element> {
  struct Raw {
    Element element;
    T centre;
  };

  FK_DEVICE CentredRows(const Input<T, Element>& x, Index first) : InputLines<true, T, Element>(x, first) {}

  FK_DEVICE Raw fetch(int located, Index k) const { return {this->element(located, k), this->x.centre[k]}; }
  FK_DEVICE T decode(Raw raw) const { return (widened(raw.element) - raw.centre) * this->x.prescale; }
};

// A Source of x · prescale, for differences.
template <bool kByRow, class T, class Element>
struct ScaledLines : InputLines<kByRow, T, Element> {
  using Raw = Element;
  using InputLines<kByRow, T, Element>::InputLines;

  FK_DEVICE Raw fetch(int located, Index k) const { return this->element(located, k); }
  FK_DEVICE T decode(Raw raw) const { return this->x.scaled(widened(raw)); }
};

template <bool kByRow, class T, class Element>
FK_DEVICE ScaledLines<kByRow, T, Element> scaled_lines(const Input<T, Element>& x, Index first) {
  return {x, first};
}

}  // namespace fk::FK_PATH
