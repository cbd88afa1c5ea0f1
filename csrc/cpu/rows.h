// One side's input, in whatever format it came. Everything that reads it widens a vector at a time.
#pragma once

#include "common/samples.h"
#include "cpu/product.h"

namespace fk::FK_PATH {

// A Matrix whose elements are T or, for float, either half.
template <class T>
struct AnyMatrix {
  void* data;
  Index row_stride, panel_stride;
  Format format;

  static AnyMatrix row_major(const void* data, Format format, Index width) {
    return {const_cast<void*>(data), width, kTile, format};
  }
  static AnyMatrix of(Matrix<T> matrix) { return {matrix.data, matrix.row_stride, matrix.panel_stride, kFormatOf<T>}; }

  template <class S>
  Matrix<S> as() const {
    return {static_cast<S*>(data), row_stride, panel_stride};
  }

  // body(the Matrix of the right type). A gradient is never float16.
  template <bool kGradient = false, class Body>
  FK_INLINE void visit(Body body) const {
    const auto typed = [&](auto element) { body(as<decltype(element)>()); };
    if constexpr (kGradient) return with_gradient_format<T>(format, typed);
    if constexpr (!kGradient) return with_format<T>(format, typed);
  }
};

constexpr int kCacheLine = 64;  // bytes

// How many elements below the top of a matrix each of a problem's rows lies.
struct RowOffsets {
  const int* places;
  Index stride;

  FK_INLINE Index operator()(Index i) const { return place_of(places, i) * stride; }
};

// The products see (x − centre) · prescale.
template <class T>
struct Rows {
  using V = Vector<T>;
  static constexpr int lanes = kLanes<T>;

  AnyMatrix<T> matrix;
  const int* places;  // as in Placement
  Index n, width;
  T* centre;  // padded with zeros to whole vectors
  T prescale = 1;

  RowOffsets offsets() const { return {places, matrix.row_stride}; }

  void find_centre(Index panel, Kernel kernel) const {
    const int columns = tile_extent(width, panel);
    if (!kind_of(kernel).shifts) return std::fill(centre + panel, centre + panel + kTile, T{0});
    const bool refine = !kind_of(kernel).of_distances;
    matrix.visit([&, offset = offsets()](auto x) {
      const auto* top = x.at(0, panel);
      V origin[kTile / lanes];
      for (int c = 0; c < columns; c += lanes) {
        origin[c / lanes] = robust_centre(n, [&](Index i) { return load(top + offset(i) + c, columns - c); });
      }
      TrimmedSum<V> deviations[kTile / lanes] = {};
      for (Index i = 0; i < n && refine; ++i) {
        // The processor can't foresee so many short pieces of rows, so the next panel's are fetched meanwhile.
        for (int c = 0; c < kTile && panel + kTile + c < width; c += kCacheLine / sizeof *top) {
          __builtin_prefetch(top + offset(i) + x.panel_stride + c, 0, 2);
        }
        for (int c = 0; c < columns; c += lanes) {
          deviations[c / lanes].add(load(top + offset(i) + c, columns - c) - origin[c / lanes]);
        }
      }
      for (int c = 0; c < columns; c += lanes) {
        store(centre + panel + c,
              centre_in<T>(matrix.format, origin[c / lanes] + deviations[c / lanes].sum / static_cast<T>(n)));
      }
    });
  }

  // The mean of a panel of the centred rows. Each tile's rows are summed apart, which keeps it accurate.
  void write_mean(Index panel, T* out) const {
    const int columns = tile_extent(width, panel);
    std::fill_n(out, kTile, T{0});
    matrix.visit([&, offset = offsets()](auto x) {
      for (Index row = 0; row < n; row += kTile) {
        for (int c = 0; c < columns; c += lanes) {
          const V middle = load(centre + panel + c);
          const auto* from = x.at(0, panel) + c;
          V sum{};
          for (Index i = row; i < lesser(n, row + kTile); ++i) sum += load(from + offset(i), columns - c) - middle;
          store(out + c, load(out + c) + sum * (prescale / static_cast<T>(n)));
        }
      }
    });
  }

  // One tile of the centred rows.
  void write_centred(Index row, Index panel, T* out) const {
    const int rows = tile_extent(n, row), columns = tile_extent(width, panel);
    const T scale = prescale, *middle = centre + panel;
    matrix.visit([&, offset = offsets()](auto x) {
      for (int r = 0; r < rows; ++r) {
        const auto* from = x.at(0, panel) + offset(row + r);
        for (int c = 0; c < columns; c += lanes) {
          store(out + r * kTile + c, (load(from + c, columns - c) - load(middle + c)) * scale);
        }
      }
    });
  }

  // The sum over all columns of `term(row i's vector, row j's, the centre's)`, for kCount rows j at once.
  template <int kCount, class Term>
  FK_INLINE void sum_columns(Index i, const Index* others, T* totals, Term term) const {
    matrix.visit([&, offset = offsets()](auto x) {
      V sums[kCount] = {};
      for (Index panel = 0; panel < width; panel += kTile) {
        const auto* top = x.at(0, panel);
        const int columns = tile_extent(width, panel);
        for (int c = 0; c < columns; c += lanes) {
          const V own = load(top + offset(i) + c, columns - c), middle = load(centre + panel + c);
#pragma GCC unroll 4
          for (int k = 0; k < kCount; ++k) {
            sums[k] += term(own, load(top + offset(others[k]) + c, columns - c), middle);
          }
        }
      }
      for (int k = 0; k < kCount; ++k) totals[k] = sum_lanes<T>(sums[k]);
    });
  }

  template <class Term>
  T sum_columns(Pair pair, Term term) const {
    T total;
    sum_columns<1>(pair.i, &pair.j, &total, term);
    return total;
  }

  // Terms for `sum_columns`. The distance comes from the rows' difference, so it loses no digits.
  auto squared_difference() const {
    return [scale = prescale](V a, V b, V) { return ((a - b) * scale) * ((a - b) * scale); };
  }
  auto centred_product() const {
    return [scale = prescale](V a, V b, V middle) { return ((a - middle) * scale) * ((b - middle) * scale); };
  }

  // From the first row. Infinite if any element is not finite.
  double largest_deviation() const {
    V largest{}, poison{};
    matrix.visit([&, offset = offsets()](auto x) {
      for (Index i = 0; i < n; ++i) {
        for (Index k = 0; k < width; k += lanes) {
          const V deviation = load(x.at(0, k) + offset(i), width - k) - load(x.at(0, k) + offset(0), width - k);
          largest = greater(largest, greater(deviation, -deviation));
          poison += deviation * T{0};
        }
      }
    });
    double result = sum_lanes<T>(poison) == 0 ? 0 : INFINITY;
    for (int lane = 0; lane < lanes; ++lane) result = greater<double>(result, largest[lane]);
    return result;
  }
};

}  // namespace fk::FK_PATH
