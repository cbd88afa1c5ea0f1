// Stage 1: one side's symmetric tiles of squared distances. The linear kernel keeps the Gram matrix itself, and
// labels have [same class].
#pragma once

#include "common/terms.h"
#include "cpu/gram.h"

namespace fk::FK_PATH {

template <class T>
class Side : public Gram<T> {
  using V = Vector<T>;
  static constexpr int lanes = kLanes<T>;

 public:
  using Gram<T>::rows, Gram<T>::tiles, Gram<T>::kernel, Gram<T>::norms, Gram<T>::kept;
  const Index* labels;  // used where the width is zero
  Spread spread;

  Side(Arena& arena, AnyMatrix<T> matrix, Index n, Index width, const Index* labels, Kernel kernel, bool keep)
      : Gram<T>(arena, matrix, n, width, kernel, keep), labels(labels) {}

  void prepare(Team team) {
    spread = {};
    if (rows.width) {
      rows.prescale = 1;
      this->paired = this->suits_pairs();
      measure(team);
      if (!(spread.mean_norm > 0x1p-40 && spread.mean_norm < 0x1p40)) rescale(team);
    }
    if (!spread.finite) return;
    team.each(kept ? tiles.count() : 0, [&](Index number) {
      const Tile tile = tiles[number];
      this->streamed ? finish(tile, kept + Triangle::offset(tile)) : compute(tile, kept + Triangle::offset(tile));
    });
    if (!rows.width) return;
    spread.typical = rough_median<kTypicalPairs>([&](int number) { return entry(sample_pair(number, rows.n)); });
  }

  // A tile of the upper triangle: the kept one, or else computed into `scratch`.
  const T* tile(Tile tile, T* scratch) const {
    if (kept) return kept + Triangle::offset(tile);
    compute(tile, scratch);
    return scratch;
  }

  // One entry. Unless tiles are kept, it may differ from theirs by rounding.
  T entry(Pair pair) const {
    const std::size_t i = pair.i, j = pair.j;
    if (kept) return kept[(triangle(j / kTile) + i / kTile) * kTileArea + i % kTile * kTile + j % kTile];
    if (kernel == Kernel::linear) return rows.sum_columns(pair, rows.centred_product());
    return rows.sum_columns(pair, rows.squared_difference());
  }

 private:
  void measure(Team team) {
    Gram<T>::prepare(team);
    double total = 0, squares = 0;
    for (Index i = 0; i < rows.n; ++i) total += norms[i], squares += static_cast<double>(norms[i]) * norms[i];
    spread.mean_norm = total / rows.n;
    spread.mean_square_norm = squares / rows.n;
  }

  // Rare: the rows are all equal, not finite, or so large or small that their squares need a prescale.
  void rescale(Team team) {
    const double largest = rows.largest_deviation();
    spread.finite = largest < INFINITY;
    if (!spread.finite || (largest == 0 && !this->paired)) return;
    rows.prescale = static_cast<T>(spread.prescale = prescale_for(largest));
    this->paired = false;
    team.wait();  // all have read the norms
    measure(team);
    spread.finite = spread.mean_norm < INFINITY;
  }

  void compute(Tile tile, T* out) const {
    if (!rows.width) return compare_labels(tile, out);
    this->multiply(tile, out);
    finish(tile, out);
  }

  void compare_labels(Tile tile, T* out) const {
    for (int r = 0; r < tile.rows; ++r, out += kTile) {
      const int columns = labels ? tile.columns : 0;
      for (int c = 0; c < columns; ++c) out[c] = labels[tile.row + r] == labels[tile.column + c];
      std::fill(out + columns, out + round_up(tile.columns, lanes), T{0});
    }
  }

  // From the Gram product's upper part to a whole tile of distances.
  void finish(Tile tile, T* out) const {
    if (kernel != Kernel::linear) subtract_from_norms(tile, out);
    for (int c = lanes; c < tile.columns && tile.diagonal(); c += lanes) {
      for (int r = 0; r < c; r += lanes) {
        transpose_block<T>([&](int lane) { return load(out + (r + lane) * kTile + c); },
                           [&](int lane, V column) { store(out + (c + lane) * kTile + r, column); });
      }
    }
  }

  void subtract_from_norms(Tile tile, T* out) const {
    const T* column_norms = norms + tile.column;
    for (int r = 0; r < tile.rows; ++r, out += kTile) {
      const T norm = norms[tile.row + r];
      Index near[kTile + kNearAtOnce];
      int count = 0;
      for (int c = tile.diagonal() ? r / lanes * lanes : 0; c < tile.columns; c += lanes) {
        const V both = norm + load(column_norms + c), distance = both - T{2} * load(out + c);
        store(out + c, distance);
        for (unsigned bits = lanes_below<T>(distance, both * Real<T>::kNear); bits; bits &= bits - 1) {
          const int at = c + __builtin_ctz(bits);
          out[at] = 0;
          if (at < tile.columns && tile.column + at != tile.row + r) near[count++] = tile.column + at;
        }
      }
      if (count) recompute(tile.row + r, near, count, out, tile.column);
    }
  }

  static constexpr int kNearAtOnce = 4;

  // The distances from row i to the rows `near`, in which the Gram product has lost too many digits.
  __attribute__((noinline)) void recompute(Index i, Index* near, int count, T* out, Index first_column) const {
    std::fill_n(near + count, kNearAtOnce - 1, near[count - 1]);
    for (const Index* others = near; others < near + count; others += kNearAtOnce) {
      T exact[kNearAtOnce];
      rows.template sum_columns<kNearAtOnce>(i, others, exact, rows.squared_difference());
      for (int k = 0; k < kNearAtOnce; ++k) out[others[k] - first_column] = exact[k];
    }
  }
};

// Ones, but for zeros on the matrix's diagonal, beyond its last column and, with `upper`, below the diagonal.
template <class T>
class TileMask {
 public:
  explicit TileMask(Tile tile, bool upper = false) {
    for (int c = 0; c < kTile; ++c) inside_[c] = c < tile.columns;
    std::fill_n(hole_, 2 * kTile, T{1});
    if (tile.diagonal()) std::fill(hole_ + (upper ? 0 : kTile), hole_ + kTile + 1, T{0});
  }
  FK_INLINE Vector<T> operator()(int r, int c, Vector<T> value) const {
    return value * (load(inside_ + c) * load(hole_ + kTile + c - r));
  }

 private:
  alignas(kVectorBytes) T inside_[kTile], hole_[2 * kTile];
};

// body(mask), where `mask(r, c, vector)` is a TileMask, or does nothing in a tile that needs none.
template <class T, class Body>
FK_INLINE void with_mask(Tile tile, bool upper, Body body) {
  if (tile.diagonal() || tile.columns % kLanes<T>) return body(TileMask<T>(tile, upper));
  body([](int, int, Vector<T> value) { return value; });
}

}  // namespace fk::FK_PATH
