// Stage 1: one side's symmetric tiles of squared distances, from the Gram product of its centred rows.
#pragma once

#include "common/terms.h"
#include "cpu/product.h"

namespace fk::FK_PATH {

// The upper triangle of an n×n matrix, in tiles.
struct Triangle {
  Index n;

  Index side() const { return blocks_of(n, kTile); }
  Index count() const { return triangle(side()); }
  Tile at(Index row, Index column) const { return {row, column, tile_extent(n, row), tile_extent(n, column)}; }
  Tile operator[](Index number) const {
    const Index j = triangle_column(number);
    return at((number - triangle(j)) * kTile, j * kTile);
  }
  static Index offset(Tile tile) { return (triangle(tile.column / kTile) + tile.row / kTile) * kTileArea; }
};

template <class T>
class Side {
  using V = Vector<T>;
  static constexpr int lanes = kLanes<T>;

 public:
  Triangle tiles;
  Index width;
  Matrix<T> rows;  // null for labels
  const Index* labels;
  bool gram;  // the linear kernel keeps the Gram matrix itself
  T *mean, *norms, *kept;
  T* packed;  // set by the owner to packed_elements() of room, which is free again once tiles are kept
  Spread spread{1, 0, 0, true};

  Side(Arena& arena, Index n, Index width, Matrix<T> rows, const Index* labels, bool gram, bool keep)
      : tiles{n}, width(width), rows(rows), labels(labels), gram(gram) {
    mean = arena.take<T>(round_up(width, kTile));
    norms = arena.take<T>(round_up(n, kTile));
    kept = keep ? arena.take<T>(tiles.count() * kTileArea) : nullptr;
    // With few rows and many columns, a packed copy would cost as much as the product and leave the cache.
    streamed_ = keep && width >= 2048 && n <= 6 * kTile;
  }

  Index packed_elements(int threads) const {
    return streamed_ ? threads * stream_elements() : Matrix<T>::elements(width, tiles.n);
  }

  void prepare(Team team) {
    if (width) {
      measure(team);
      if (!(spread.mean_norm > 0x1p-40 && spread.mean_norm < 0x1p40)) rescale(team);
    }
    if (!kept) return;
    team.each(tiles.count(), [&](Index number) {
      const Tile tile = tiles[number];
      streamed_ ? finish(tile, kept + Triangle::offset(tile)) : compute(tile, kept + Triangle::offset(tile));
    });
  }

  // Kept tiles exist for the upper triangle alone; others are computed into `scratch` anywhere.
  const T* tile(Tile tile, T* scratch) const {
    if (kept) return kept + Triangle::offset(tile);
    compute(tile, scratch);
    return scratch;
  }

  FK_INLINE V centred(Index row, Index column) const {
    return (load(rows.at(row, column), width - column) - load(mean + column)) * static_cast<T>(spread.prescale);
  }

 private:
  bool streamed_;

  Index stream_elements() const { return Matrix<T>::elements(kTile, tiles.n) + tiles.count() * kTileArea; }

  void measure(Team team) {
    streamed_ ? stream_gram(team) : pack_all(team);
    spread.mean_norm = std::accumulate(norms, norms + tiles.n, 0.0) / tiles.n;
  }

  // Rare: the rows are all equal, not finite, or so large or small that their squares need a prescale.
  void rescale(Team team) {
    double largest = 0;
    for (Index i = 0; i < tiles.n; ++i) {
      for (Index k = 0; k < width; ++k) {
        const T deviation = std::abs(*rows.at(i, k) - *rows.at(0, k));
        spread.finite &= deviation < INFINITY;
        largest = greater<double>(deviation, largest);
      }
    }
    if (!spread.finite || largest == 0) return;
    spread.prescale = prescale_for(largest);
    team.wait();
    measure(team);
    spread.finite = spread.mean_norm < INFINITY;
  }

  // Centres one panel of columns, and writes it transposed from row `first` of `to`.
  void pack_panel(Index panel, Matrix<T> to, Index first) const {
    const Index n = tiles.n;
    const int columns = tile_extent(width, panel);
    // Means are taken relative to the first row, so that equal rows centre to exactly zero.
    V origin[kTile / lanes], sums[kTile / lanes] = {};
    for (int c = 0; c < columns; c += lanes) origin[c / lanes] = load(rows.at(0, panel) + c, columns - c);
    for (Index i = 1; i < n; ++i) {
      const T* row = rows.at(i, panel);
      for (int c = 0; c < columns; c += lanes) sums[c / lanes] += load(row + c, columns - c) - origin[c / lanes];
    }
    for (int c = 0; c < columns; c += lanes) store(mean + panel + c, origin[c / lanes] + sums[c / lanes] / T(n));
    const T prescale = static_cast<T>(spread.prescale);
    const Index stride = rows.row_stride;
    for (Index i = 0; i < round_up(n, kPadding); i += lanes) {
      for (int c = 0; c < columns; c += lanes) {
        T* target = to.at(first + c, i);
        const auto write = [&](int k, V column) { store(target + k * kTile, column); };
        if (i + lanes <= n && c + lanes <= columns) {
          const T* source = rows.at(i, panel) + c;
          const V centre = load(mean + panel + c);
          transpose_block<T>([&](int r) { return (load(source + r * stride) - centre) * prescale; }, write);
        } else {
          V edge[lanes] = {};
          for (int r = 0; r < lanes && i + r < n; ++r) edge[r] = centred(i + r, panel + c);
          transpose_block<T>([&](int r) { return edge[r]; }, write);
        }
      }
    }
  }

  void pack_all(Team team) {
    const auto transposed = Matrix<T>::panels(packed, width);
    team.each(blocks_of(width, kTile), [&](Index panel) { pack_panel(panel * kTile, transposed, panel * kTile); });
    team.each(tiles.side(), [&](Index block) {
      const Index first = block * kTile;
      const int count = tile_extent(tiles.n, first);
      V totals[kTile / lanes] = {};
      for (Index start = 0; start < width; start += kTile) {  // summed in the product's own order, tile by tile
        for (int c = 0; c < count; c += lanes) {
          const T* column = transposed.at(start, first) + c;
          V sum{};
          for (int k = 0; k < tile_extent(width, start); ++k)
            sum += load(column + k * kTile) * load(column + k * kTile);
          totals[c / lanes] += sum;
        }
      }
      for (int c = 0; c < kTile; c += lanes) store(norms + first + c, totals[c / lanes]);
    });
  }

  // Each thread packs a panel at a time and adds it to a Gram matrix of its own.
  void stream_gram(Team team) {
    const Index panels = blocks_of(width, kTile), parts = lesser<Index>(team.size, panels);
    const auto gram_of = [&](Index part) { return packed + part * stream_elements(); };
    team.each(parts, [&](Index part) {
      const auto slab = Matrix<T>::panels(gram_of(part) + tiles.count() * kTileArea, kTile);
      const Index begin = panels * part / parts * kTile, end = panels * (part + 1) / parts * kTile;
      for (Index panel = begin; panel < end; panel += kTile) {
        pack_panel(panel, slab, 0);
        for (Index number = 0; number < tiles.count(); ++number) {
          const Tile tile = tiles[number];
          multiply_tile<true>(gram_of(part) + number * kTileArea, slab.at(0, tile.row), slab.at(0, tile.column),
                              tile.rows, tile.columns, tile_extent(width, panel), panel > begin, tile.diagonal());
        }
      }
    });
    team.each(tiles.count(), [&](Index number) {
      const Tile tile = tiles[number];
      for (int r = 0; r < tile.rows; ++r) {
        for (int c = tile.diagonal() ? r / lanes * lanes : 0; c < tile.columns; c += lanes) {
          const Index at = number * kTileArea + r * kTile + c;
          V sum{};
          for (Index part = 0; part < parts; ++part) sum += load(gram_of(part) + at);
          store(kept + at, sum);
        }
      }
      for (int r = 0; r < kTile && tile.diagonal(); ++r) {
        norms[tile.row + r] = r < tile.rows ? kept[number * kTileArea + r * (kTile + 1)] : 0;
      }
    });
  }

  void compute(Tile tile, T* out) const {
    if (!width) return compare_labels(tile, out);
    const auto transposed = Matrix<T>::panels(packed, width);
    multiply_deep<true>(out, transposed, transposed, tile, width, tile.diagonal());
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
    for (int c = lanes; c < tile.columns && tile.diagonal(); c += lanes) {
      for (int r = 0; r < c; r += lanes) {
        transpose_block<T>([&](int lane) { return load(out + (r + lane) * kTile + c); },
                           [&](int lane, V column) { store(out + (c + lane) * kTile + r, column); });
      }
    }
    if (gram) return;
    const T* column_norms = norms + tile.column;
    for (int r = 0; r < tile.rows; ++r, out += kTile) {
      const T norm = norms[tile.row + r];
      for (int c = 0; c < tile.columns; c += lanes) {
        const V both = norm + load(column_norms + c), distance = both - T{2} * load(out + c);
        store(out + c, distance);
        for (unsigned near = lanes_below<T>(distance, both * Real<T>::kNear); near; near &= near - 1) {
          const int at = c + __builtin_ctz(near);
          out[at] = at < tile.columns ? exact_distance(tile.row + r, tile.column + at) : 0;
        }
      }
    }
  }

  __attribute__((noinline)) T exact_distance(Index i, Index j) const {
    V sum{};
    for (Index k = 0; k < width && i != j; k += lanes) {
      const V difference = (load(rows.at(i, k), width - k) - load(rows.at(j, k), width - k)) * T(spread.prescale);
      sum += difference * difference;
    }
    return sum_lanes<T>(sum);
  }
};

}  // namespace fk::FK_PATH
