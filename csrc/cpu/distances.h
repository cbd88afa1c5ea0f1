// Stage 1: one side's symmetric tiles of squared distances. Some kernels keep the Gram matrix itself, and
// labels have [same class]. A diagonal tile holds nothing under its blocks of lanes on the diagonal.
#pragma once

#include "common/terms.h"
#include "cpu/gram.h"
#include "cpu/strips.h"

namespace fk::FK_PATH {

template <class T>
class Side : public Gram<T> {
  using V = Vector<T>;
  static constexpr int lanes = kLanes<T>;

 public:
  using Gram<T>::rows, Gram<T>::tiles, Gram<T>::kernel, Gram<T>::norms, Gram<T>::kept;
  const Index* labels;  // used where the width is zero
  Spread spread;

  Side(Arena& arena, Rows<T> input, const Index* labels, Kernel kernel, bool keep)
      : Gram<T>(arena, input, kernel, keep), labels(labels), has_close_rows_(arena.take<bool>(1)) {}

  void prepare(Team team) {
    spread = {};
    if (team.rank == 0) *has_close_rows_ = false;
    if (rows.width) {
      rows.prescale = 1;
      this->uncentred = this->suits_uncentred();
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

  // Where a kept entry is.
  const T* address(Pair pair) const {
    const std::size_t i = pair.i, j = pair.j;
    return kept + (triangle(j / kTile) + i / kTile) * kTileArea + i % kTile * kTile + j % kTile;
  }

  // One entry. Unless tiles are kept, it may differ from theirs by rounding.
  T entry(Pair pair) const {
    if (kept) return *address(pair);
    if (!kind_of(kernel).of_distances) return rows.sum_columns(pair, rows.centred_product());
    return rows.sum_columns(pair, rows.squared_difference());
  }

  // Whether some rows differ by too little for a split product to keep the digits that their gradient needs.
  // It is known once every tile has been computed.
  bool has_close_rows() const { return *has_close_rows_; }

 private:
  bool* has_close_rows_;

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
    if (!spread.finite || (largest == 0 && !this->uncentred)) return;
    rows.prescale = static_cast<T>(spread.prescale = kind_of(kernel).shifts ? prescale_for(largest) : 1);
    this->uncentred = false;
    team.wait();  // all have read the norms
    measure(team);
    spread.finite = spread.mean_norm < INFINITY;
  }

  void compute(Tile tile, T* out) const {
    rows.width ? this->multiply(tile, out) : compare_labels(tile, out);
    finish(tile, out);
  }

  void compare_labels(Tile tile, T* out) const {
    const int columns = labels ? tile.columns : 0;
    for (int r = 0; r < tile.rows; ++r, out += kTile) {
      for (int c = 0; c < columns; ++c) out[c] = labels[tile.row + r] == labels[tile.column + c];
      std::fill(out + columns, out + round_up(tile.columns, lanes), T{0});
    }
  }

  // From the Gram product to distances. Rows are cleared up to a whole strip, so that all of it is finite.
  void finish(Tile tile, T* out) const {
    if (rows.width && kind_of(kernel).of_distances) subtract_from_norms(tile, out);
    std::fill(out + tile.rows * kTile, out + round_up(tile.rows, lanes) * kTile, T{0});
  }

  void subtract_from_norms(Tile tile, T* out) const {
    const T *column_norms = norms + tile.column, near_share = this->splits ? kNearWhenSplit : Real<T>::kNear;
    for (int r = 0; r < tile.rows; ++r, out += kTile) {
      const T norm = norms[tile.row + r];
      const int first = tile.diagonal() ? r / lanes * lanes : 0;
      V margin{};  // negative where some pair is near
      for (int c = first; c < tile.columns; c += lanes) {
        const V both = norm + load(column_norms + c), distance = both - T{2} * load(out + c);
        store(out + c, distance);
        margin = lesser(margin, distance - both * near_share);
      }
      if (!lanes_below<T>(margin, V{})) continue;
      Index near[kTile + kNearAtOnce];
      int count = 0;
      for (int c = first; c < tile.columns; c += lanes) {
        const V least = (norm + load(column_norms + c)) * near_share;
        for (unsigned bits = lanes_below<T>(load(out + c), least); bits; bits &= bits - 1) {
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
    const T close_share = rows.matrix.format == Format::bfloat16 ? 0x1p-16f : kNearWhenSplit;
    std::fill_n(near + count, kNearAtOnce - 1, near[count - 1]);
    for (const Index* others = near; others < near + count; others += kNearAtOnce) {
      T exact[kNearAtOnce];
      rows.template sum_columns<kNearAtOnce>(i, others, exact, rows.squared_difference());
      for (int k = 0; k < kNearAtOnce; ++k) {
        out[others[k] - first_column] = exact[k];
        if (this->splits && exact[k] > 0 && exact[k] < close_share * (norms[i] + norms[others[k]]) &&
            !__atomic_load_n(has_close_rows_, __ATOMIC_RELAXED)) {
          __atomic_store_n(has_close_rows_, true, __ATOMIC_RELAXED);
        }
      }
    }
  }
};

}  // namespace fk::FK_PATH
