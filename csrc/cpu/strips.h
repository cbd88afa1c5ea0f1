// A tile is worked through in strips of as many rows as a vector has lanes.
//
// A strip's kernel values go to a buffer in the first-level cache, and are summed from there. Apart, each of those
// loops keeps its numbers in registers, and only the first depends on the kernel.
#pragma once

#include "cpu/product.h"

namespace fk::FK_PATH {

// Rows from `row` of a tile, and in them the columns from `begin`. Only entries above the matrix's diagonal count.
template <class T>
struct Strip {
  static constexpr int lanes = kLanes<T>;
  Tile tile;
  int row, begin;

  FK_INLINE const T* of(const T* whole_tile) const { return whole_tile + row * kTile; }

  // body(r, c) for each vector, with r counted from the strip's first row.
  template <class Body>
  FK_INLINE void each_vector(Body body) const {
    for (int c = begin; c < tile.columns; c += lanes) {
#pragma GCC unroll 4
      for (int r = 0; r < lanes; ++r) body(r, c);
    }
  }

  // A vector of the strip. The processor can't foresee this order, so each load fetches a part of the next strip.
  FK_INLINE Vector<T> read(const T* whole_tile, int r, int c) const {
    __builtin_prefetch(of(whole_tile) + (kTile + c + r) * lanes);
    return load(of(whole_tile) + r * kTile + c);
  }

  // Sets to zero what does not count, whatever it held. Rows beyond the last lie below the diagonal.
  FK_INLINE void clear_outside(T* values) const {
    Vector<T> lane;
    for (int number = 0; number < lanes; ++number) lane[number] = number;
    const int last = tile.columns / lanes * lanes;
    for (int r = 0; r < lanes && last < tile.columns; ++r) {
      T* at = values + r * kTile + last;
      store(at, lane < static_cast<T>(tile.columns - last) ? load(at) : Vector<T>{});
    }
    for (int r = 0; r < lanes && tile.diagonal(); ++r) {
      T* at = values + r * kTile + begin;
      store(at, lane > static_cast<T>(r) ? load(at) : Vector<T>{});
    }
  }
};

template <class T, class Body>
FK_INLINE void each_strip(Tile tile, Body body) {
  for (int row = 0; row < tile.rows; row += kLanes<T>) body(Strip<T>{tile, row, tile.diagonal() ? row : 0});
}

template <class T>
struct StripBuffer {
  alignas(kVectorBytes) T data[kLanes<T> * kTile];

  FK_INLINE Vector<T> operator()(int r, int c) const { return load(data + r * kTile + c); }
};

// K' of a strip of the tile `entries`, with zeros outside.
template <class T>
__attribute__((noinline)) void evaluate_strip(Kernel kernel, Radial<T> radial, Strip<T> strip, const T* entries,
                                              StripBuffer<T>& values) {
  with_kernel(kernel, [&](auto constant) {
    strip.each_vector([&](int r, int c) {
      store(values.data + r * kTile + c, evaluate<constant.value>(radial, strip.read(entries, r, c)).value);
    });
  });
  strip.clear_outside(values.data);
}

// The same, and ∂K'/∂D.
template <class T>
__attribute__((noinline)) void evaluate_strip(Kernel kernel, Radial<T> radial, Strip<T> strip, const T* entries,
                                              StripBuffer<T>& values, StripBuffer<T>& slopes) {
  with_kernel(kernel, [&](auto constant) {
    strip.each_vector([&](int r, int c) {
      const int at = r * kTile + c;
      const Vector<T> entry = strip.read(entries, r, c);
      const auto k = evaluate<constant.value>(radial, entry);
      store(values.data + at, k.value);
      // Equal rows pull nowhere, and a steep kernel would only magnify the rounding between the two products.
      store(slopes.data + at, !kind_of(constant.value).of_distances ? k.slope : entry > T{0} ? k.slope : Vector<T>{});
    });
  });
  strip.clear_outside(values.data);
  strip.clear_outside(slopes.data);
}

// Adds a vector to as many doubles.
template <class T>
FK_INLINE void add_lanes(double* to, Vector<T> values) {
  T parts[kLanes<T>];
  store(parts, values);
  for (int lane = 0; lane < kLanes<T>; ++lane) to[lane] += parts[lane];
}

// Adds a tile and its mirror image to a matrix's row sums. Within the tile they are carried in T.
template <class T>
class RowSums {
  using V = Vector<T>;
  static constexpr int lanes = kLanes<T>;

 public:
  RowSums(Tile tile, double* totals) : tile_(tile), totals_(totals) {}

  ~RowSums() {
    for (int c = 0; c < tile_.columns; c += lanes) add_lanes<T>(totals_ + tile_.column + c, columns_[c / lanes]);
  }

  // `add(r, c, to_row, to_column)` adds one vector's share to the sum of its row, and to those of its columns.
  template <class Add>
  FK_INLINE void add_shares(Strip<T> strip, Add add) {
    V rows[lanes] = {};
    for (int c = strip.begin; c < tile_.columns; c += lanes) {
      V halves[2] = {columns_[c / lanes], V{}};  // two chains of additions, which overlap
#pragma GCC unroll 16
      for (int r = 0; r < lanes; ++r) add(r, c, rows[r], halves[r % 2]);
      columns_[c / lanes] = halves[0] + halves[1];
    }
    add_lanes<T>(totals_ + tile_.row + strip.row, sum_each<T>(rows));
  }

  // Of a symmetric matrix, whose vectors are `entry(r, c)`.
  template <class Entry>
  FK_INLINE void add(Strip<T> strip, Entry&& entry) {
    add_shares(strip, [&](int r, int c, V& to_row, V& to_column) {
      const V value = entry(r, c);
      to_row += value, to_column += value;
    });
  }

  // Of the product of a symmetric matrix with a vector.
  FK_INLINE void add_product(Strip<T> strip, const StripBuffer<T>& matrix, const T* vector) {
    const T *by_row = vector + tile_.row + strip.row, *by_column = vector + tile_.column;
    add_shares(strip, [&](int r, int c, V& to_row, V& to_column) {
      to_row += matrix(r, c) * load(by_column + c), to_column += matrix(r, c) * by_row[r];
    });
  }

  // Of a symmetric matrix, whose squares are added to `squares`.
  FK_INLINE void add_with_squares(Strip<T> strip, const StripBuffer<T>& matrix, V& squares) {
    V parts[2] = {};
    add(strip, [&](int r, int c) {
      parts[r % 2] += matrix(r, c) * matrix(r, c);
      return matrix(r, c);
    });
    squares += parts[0] + parts[1];
  }

 private:
  Tile tile_;
  double* totals_;
  V columns_[kTile / lanes] = {};
};

// Completes a diagonal tile, which has zeros below the diagonal in its blocks of lanes there, and nothing under those.
template <class T>
void mirror_upper(Tile tile, T* values) {
  constexpr int lanes = kLanes<T>;
  for (int c = 0; c < tile.columns; c += lanes) {
    for (int r = 0; r <= c; r += lanes) {
      transpose_block<T>([&](int lane) { return load(values + (r + lane) * kTile + c); },
                         [&](int lane, Vector<T> column) {
                           T* to = values + (c + lane) * kTile + r;
                           store(to, r == c ? load(to) + column : column);
                         });
    }
  }
}

}  // namespace fk::FK_PATH
