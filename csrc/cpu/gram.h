// Tiles of one side's Gram matrix, and its rows' squared norms, from a transposed copy of the rows.
#pragma once

#include "cpu/split_rows.h"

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

// Halves are multiplied uncentred only where |x_i|² + |x_j|² is mostly within this multiple of D_ij. Wide rows are
// allowed less, since their distances differ less from one another.
FK_INLINE double most_cancellation(Kernel kernel, Index width) {
  return !kind_of(kernel).of_distances || width > 4096 ? 3 : 8;
}

// The copy holds one of four things:
// - for float and double, the centred rows;
// - for halves, their bits as they came, which each product widens and centres a block at a time;
// - for `uncentred` bfloat16, pairs for the processor's dot product;
// - with `splits`, the operands of the matrix unit: one piece if `uncentred`, and otherwise two.
// A `streamed` side has no copy. Each thread packs one panel at a time, and adds it to a Gram matrix of its own.
template <class T>
class Gram {
  using V = Vector<T>;
  static constexpr int lanes = kLanes<T>;

 public:
  Rows<T> rows;
  Triangle tiles;
  Kernel kernel;
  bool streamed, splits, uncentred = false;
  T *norms, *kept;
  T* packed;  // set by the owner to packed_elements() of room, which is free again once tiles are kept

  Gram(Arena& arena, Rows<T> input, Kernel kernel, bool keep)
      : rows(input),
        tiles{rows.n},
        kernel(kernel),
        // With few rows and many columns, a copy would cost as much as the product and leave the cache.
        streamed(keep && rows.width >= 2048 && rows.n <= 6 * kTile),
        // Rows that can't be centred need more digits than the matrix unit keeps.
        splits(kHasMatrixUnit<T> && kind_of(kernel).shifts && is_worth_splitting(lesser(rows.n, rows.width))),
        norms(arena.take<T>(round_up(rows.n, kTile))),
        kept(keep ? arena.take<T>(tiles.count() * kTileArea) : nullptr) {
    rows.centre = arena.take<T>(round_up(rows.width, kTile));
  }

  Index packed_elements(int threads) const {
    if (streamed) return threads * stream_elements();
    if (splits) return SplitRows::elements(rows.n, rows.width, 2);
    return Matrix<T>::elements(is_half(rows.matrix.format) ? blocks_of(rows.width, 2) : rows.width, rows.n);
  }

  // Whether the processor multiplies these rows as they came, and their mean is small enough to go uncentred.
  bool suits_uncentred() const {
    if (!(kHasPairs<T> || splits) || rows.matrix.format != Format::bfloat16) return false;
    int suitable = 0;
    for (int number = 0; number < kTypicalPairs; ++number) {
      const Pair pair = sample_pair(number, rows.n);
      const T both = rows.sum_columns(pair, [](V a, V b, V) { return a * a + b * b; });
      suitable += both <= most_cancellation(kernel, rows.width) * rows.sum_columns(pair, rows.squared_difference());
    }
    return 2 * suitable > kTypicalPairs;
  }

  int pieces() const { return uncentred ? 1 : 2; }

  // Finds the centre and the norms. A streamed side also leaves its whole product in the kept tiles.
  void prepare(Team team) {
    if (uncentred) team.once([&] { std::fill_n(rows.centre, round_up(rows.width, kTile), T{0}); });
    if (streamed) return stream(team);
    if (splits) return split(team);
    team.each(blocks_of(depth(), kTile), [&](Index panel) {
      narrow() ? pack_bits(panel * kTile) : pack(panel * kTile, Matrix<T>::panels(packed, depth()), panel * kTile);
    });
    team.each(tiles.side(), [&](Index block) { find_norms(block * kTile); });
  }

  // On the diagonal, only the blocks of lanes on or above it.
  void multiply(Tile tile, T* out) const {
    if constexpr (kHasMatrixUnit<T>) {
      if (splits) return SplitRows(packed, rows.n, rows.width, pieces()).multiply(tile, out, false);
    }
    alignas(kVectorBytes) Widened left, right;
    for (Index k = 0; k < depth(); k += kTile) {
      const T* a = block(k, tile.row, left);
      add_product(out, a, tile.diagonal() ? a : block(k, tile.column, right), tile, k, k > 0);
    }
  }

 private:
  using Widened = T[std::is_same_v<T, float> ? kTileArea : 1];

  // A streamed side gives the matrix unit so many columns at once, in one piece, or half as many in two.
  static constexpr int kStreamedDepth = 4 * kTile;

  bool paired() const { return kHasPairs<T> && uncentred; }
  Index depth() const { return paired() ? blocks_of(rows.width, 2) : rows.width; }
  bool narrow() const { return std::is_same_v<T, float> && is_half(rows.matrix.format) && !uncentred; }

  // Of one thread: its Gram matrix, and then its panel or, for the matrix unit, its norms and its columns.
  Index stream_elements() const {
    const Index slab = splits ? round_up(rows.n, kTile) + SplitRows::elements(rows.n, kStreamedDepth, 1)
                              : Matrix<T>::elements(kTile, rows.n);
    return tiles.count() * kTileArea + slab;
  }

  template <class S>
  Matrix<S> narrow_copy() const {
    return Matrix<S>::panels(reinterpret_cast<S*>(packed), rows.width);
  }

  void add_product(T* out, const T* a, const T* b, Tile tile, Index k, bool add) const {
    (paired() ? multiply_tile<true, kHasPairs<T>, T>
              : multiply_tile<true, false, T>)(out, a, b, tile.rows, tile.columns, tile_extent(depth(), k), add,
                                               tile.diagonal());
  }

  // Writes `read(row, c)`, a vector of the panel's columns, transposed from row `first` of `to`.
  // The last row is repeated as padding, so that it is finite wherever the rows are.
  template <class S, class Read>
  FK_INLINE void transpose_panel(Index panel, Matrix<S> to, Index first, Read read) const {
    const Index last = rows.n - 1;
    const int columns = tile_extent(depth(), panel);
    for (Index i = 0; i < round_up(rows.n, kPadding); i += lanes) {
      for (int c = 0; c < columns; c += lanes) {
        S* target = to.at(first + c, i);
        const auto write = [&](int k, V column) { store(target + k * kTile, column); };
        if (i + lanes <= rows.n && c + lanes < columns + (panel + kTile < depth())) {
          transpose_block<T>([&](int r) { return read(i + r, c, std::true_type{}); }, write);
        } else {
          V edge[lanes];
          for (int r = 0; r < lanes; ++r) edge[r] = read(lesser(i + r, last), c, std::false_type{});
          transpose_block<T>([&](int r) { return edge[r]; }, write);
        }
      }
    }
  }

  void pack(Index panel, Matrix<T> to, Index first) const {
    if constexpr (kHasPairs<T>) {
      if (uncentred) {
        const BFloat16* top = rows.matrix.template as<BFloat16>().data + 2 * panel;
        const RowOffsets offset = rows.offsets();
        const Index columns = rows.width - 2 * panel;
        return transpose_panel(panel, to, first, [=](Index i, int c, auto whole) {
          return load_pairs(top + offset(i) + 2 * c, whole ? 2 * lanes : columns - 2 * c);
        });
      }
    }
    rows.find_centre(panel, kernel);
    rows.matrix.visit([&](auto x) {
      const auto* top = x.at(0, panel);
      const T prescale = rows.prescale, *centre = rows.centre + panel;
      const RowOffsets offset = rows.offsets();
      const Index columns = rows.width - panel;
      transpose_panel(panel, to, first, [=](Index i, int c, auto whole) {
        return (load(top + offset(i) + c, whole ? lanes : columns - c) - load(centre + c)) * prescale;
      });
    });
  }

  void pack_bits(Index panel) const {
    if constexpr (std::is_same_v<T, float>) {
      rows.find_centre(panel, kernel);
      const HalfBits* top = rows.matrix.template as<HalfBits>().at(0, panel);
      const RowOffsets offset = rows.offsets();
      const Index columns = rows.width - panel;
      transpose_panel(panel, narrow_copy<HalfBits>(), panel, [=](Index i, int c, auto whole) {
        return load(top + offset(i) + c, whole ? lanes : columns - c);
      });
    }
  }

  // The product's operand for depths from k and rows from `row`.
  const T* block(Index k, Index row, T* widened) const {
    if (!narrow()) return Matrix<T>::panels(packed, depth()).at(k, row);
    const int count = round_up(tile_extent(rows.n, row), kPadding), steps = tile_extent(rows.width, k);
    const T prescale = rows.prescale;
    rows.matrix.visit([&](auto x) {
      const auto* from = narrow_copy<std::remove_pointer_t<decltype(x.data)>>().at(k, row);
      for (int step = 0; step < steps; ++step) {
        const T centre = rows.centre[k + step];
        for (int at = step * kTile; at < step * kTile + count; at += lanes) {
          store(widened + at, (load(from + at) - centre) * prescale);
        }
      }
    });
    return widened;
  }

  // Summed in the product's own order, so that the distance of equal rows is exactly zero.
  void find_norms(Index first) const {
    alignas(kVectorBytes) Widened widened;
    const int count = tile_extent(rows.n, first);
    V totals[kTile / lanes] = {};
    for (Index k = 0; k < depth(); k += kTile) {
      const T* operand = block(k, first, widened);
      V sums[kTile / lanes] = {};
      for (int step = 0; step < tile_extent(depth(), k); ++step) {
#pragma GCC unroll 6
        for (int v = 0; v < kTile / lanes; ++v) {
          const V value = v * lanes < count ? load(operand + step * kTile + v * lanes) : V{};
          sums[v] = paired() ? multiply_add<kHasPairs<T>>(sums[v], value, value) : sums[v] + value * value;
        }
      }
      for (int v = 0; v < kTile / lanes; ++v) totals[v] += sums[v];
    }
    for (int c = 0; c < kTile; c += lanes) store(norms + first + c, totals[c / lanes]);
  }

  void split(Team team) const {
    if constexpr (kHasMatrixUnit<T>) {
      team.each(uncentred ? 0 : blocks_of(rows.width, kTile),
                [&](Index panel) { rows.find_centre(panel * kTile, kernel); });
      team.each(tiles.side(), [&](Index block) {
        std::fill_n(norms + block * kTile, kTile, T{0});
        SplitRows(packed, rows.n, rows.width, pieces()).fill(rows, block * kTile, 0, norms);
      });
    }
  }

  // The Gram matrix of the columns from `begin` to `end`.
  void stream_panels(Team team, T* gram, Index begin, Index end) const {
    const auto slab = Matrix<T>::panels(gram + tiles.count() * kTileArea, kTile);
    for (Index panel = begin; panel < end && !team.stopping(); panel += kTile) {
      pack(panel, slab, 0);
      for (Index number = 0; number < tiles.count(); ++number) {
        const Tile tile = tiles[number];
        add_product(gram + number * kTileArea, slab.at(0, tile.row), slab.at(0, tile.column), tile, panel,
                    panel > begin);
      }
    }
  }

  // The same on the matrix unit.
  void stream_split(Team team, T* gram, Index begin, Index end) const {
    if constexpr (kHasMatrixUnit<T>) {
      T *own_norms = gram + tiles.count() * kTileArea, *room = std::fill_n(own_norms, round_up(rows.n, kTile), T{0});
      for (Index first = begin; first < end && !team.stopping(); first += kStreamedDepth / pieces()) {
        const Index count = lesser<Index>(kStreamedDepth / pieces(), end - first);
        for (Index panel = first; panel < first + count && !uncentred; panel += kTile) {
          rows.find_centre(panel, kernel);
        }
        const SplitRows slab(room, rows.n, count, pieces());
        for (Index row = 0; row < rows.n; row += kTile) slab.fill(rows, row, first, own_norms);
        for (Index number = 0; number < tiles.count(); ++number)
          slab.multiply(tiles[number], gram + number * kTileArea, first > begin);
      }
      for (Index i = 0; i < rows.n; ++i) gram[Triangle::offset({i, i, 1, 1}) + i % kTile * (kTile + 1)] = own_norms[i];
    }
  }

  void stream(Team team) const {
    const Index panels = blocks_of(depth(), kTile), parts = lesser<Index>(team.size, panels);
    const auto gram_of = [&](Index part) { return packed + part * stream_elements(); };
    team.each(parts, [&](Index part) {
      const Index begin = panels * part / parts * kTile, end = lesser(depth(), panels * (part + 1) / parts * kTile);
      splits ? stream_split(team, gram_of(part), begin, end) : stream_panels(team, gram_of(part), begin, end);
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
};

}  // namespace fk::FK_PATH
