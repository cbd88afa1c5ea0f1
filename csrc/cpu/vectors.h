// The last stage of `forms` and `products`: tiles of M, times vectors. A task is one band of M's rows.
#pragma once

#include "cpu/workspace.h"

namespace fk::FK_PATH {

// One term's tile of M.
template <class T>
void write_entries(const Workspace<T>& space, int number, Tile tile, const T* const (&entries)[2], T* out) {
  const int sides = space.call.input[1] || space.call.labels ? 2 : 1;
  StripBuffer<T> kernel;
  each_strip<T>(tile, [&](Strip<T> strip) {
    T* rows = out + strip.row * kTile;
    for (int side = 0; side < sides; ++side) {
      space.evaluate(number, side, strip, entries[side], kernel);
      const T factor = space.terms[number].self[side], *u = space.rows(number).vector(kOffsetX + side);
      strip.each_vector([&](int r, int c) {
        const Vector<T> own = factor * kernel(r, c) + (u[tile.row + strip.row + r] + load(u + tile.column + c));
        store(rows + r * kTile + c, side ? own * load(rows + r * kTile + c) : own);
      });
    }
    strip.clear_outside(rows);
  });
  if (tile.diagonal()) mirror_upper(tile, out);
}

template <class T>
void read_vectors(const Vectors& vectors, Index row, int rows, Index panel, T* out) {
  const int columns = tile_extent(vectors.count, panel);
  AnyMatrix<T>::row_major(vectors.data, vectors.format, vectors.count).template visit<true>([&](auto from) {
    for (int r = 0; r < rows; ++r) {
      const auto* line = from.at(row + r, panel);
      for (int c = 0; c < columns; c += kLanes<T>) store(out + r * kTile + c, load(line + c, columns - c));
    }
  });
}

// Adds `weight` times each column's dot product, of a tile of V with one of MV, to the band's part of the forms.
template <class T>
void add_forms(T* forms, const T* own, const T* product, int rows, int columns, T weight) {
  for (int c = 0; c < columns; c += kLanes<T>) {
    Vector<T> sums[4] = {};
    for (int r = 0; r < rows; r += 4) {
#pragma GCC unroll 4
      for (int at = 0; at < 4; ++at) {
        if (r + at < rows) sums[at] += load(own + (r + at) * kTile + c) * load(product + (r + at) * kTile + c);
      }
    }
    store(forms + c, load(forms + c, columns - c) + weight * ((sums[0] + sums[1]) + (sums[2] + sums[3])), columns - c);
  }
}

// vᵀMv needs only the upper triangle. MV makes each tile for both of its bands, so that no two tasks share a row.
template <class T>
void multiply_vectors(Team team, const Workspace<T>& space) {
  const Vectors& vectors = space.call.vectors;
  const bool forms = space.call.options.statistic == Statistic::forms;
  const Index n = space.slice.n, terms = space.call.options.terms, bands = space.tiles.side();
  T *matrices = space.term_tiles + team.rank * terms * kTileArea, *out = static_cast<T*>(vectors.out);
  team.each(bands, [&](Index band) {
    const Index row = band * kTile;
    const int rows = tile_extent(n, row);
    for (Index other = forms ? row : 0; other < n && !team.stopping(); other += kTile) {
      const Tile tile = space.tiles.at(lesser(row, other), greater(row, other));
      const T* const entries[] = {space.sides[0].tile(tile, space.scratch(team, 0)),
                                  space.sides[1].tile(tile, space.scratch(team, 1))};
      for (int term = 0; term < terms; ++term) write_entries(space, term, tile, entries, matrices + term * kTileArea);
      T *operand = space.scratch(team, 0), *own = space.scratch(team, 1), *product = space.scratch(team, 2);
      for (Index panel = 0; panel < vectors.count; panel += kTile) {
        const int columns = tile_extent(vectors.count, panel), depth = tile_extent(n, other);
        read_vectors(vectors, other, depth, panel, operand);
        if (forms) read_vectors(vectors, row, rows, panel, own);
        for (int term = 0; term < terms; ++term) {
          multiply_tiles(product, matrices + term * kTileArea, other < row, operand, rows, columns, depth, false,
                         vectors.format == Format::bfloat16 ? 1 : 0);
          if (forms) {
            add_forms(out + (band * terms + term) * vectors.count + panel, own, product, rows, columns,
                      T(tile.diagonal() ? 1 : 2));
            continue;
          }
          for (int r = 0; r < rows; ++r) {
            T* to = out + (row + r) * vectors.count + panel;
            for (int c = 0; c < columns; ++c) to[c] += product[r * kTile + c];
          }
        }
      }
      team.interruption->advance(1.0 / (forms ? space.tiles.count() : bands * bands));
    }
  });
}

}  // namespace fk::FK_PATH
