// Matrix products on 96×96 tiles.
#pragma once

#include "cpu/split.h"
#include "cpu/team.h"

namespace fk::FK_PATH {

// The register tile is three vectors wide and fills three quarters of the registers. 96 is a multiple of it on
// every path, and a strip of 96 of its rows stays in a 32 KB first-level cache.
constexpr int kTile = 96, kTileArea = kTile * kTile;
constexpr int kMicroRows = kRegisters / 4, kMicroVectors = 3;
// Workspace rows and columns reach a multiple of this, so edges need no masks.
constexpr int kPadding = kHasMatrixUnit<float> ? kSplitLines : 16;
constexpr int kTileBlocks = kTileArea * sizeof(float) / sizeof(Block);  // a tile split in two pieces takes as much room

// Columns come in panels of kTile. A caller's row-major matrix is the case of panels side by side.
template <class T>
struct Matrix {
  T* data;
  Index row_stride, panel_stride;

  static Matrix row_major(const void* data, Index first_row, Index width) {
    return {data ? static_cast<T*>(const_cast<void*>(data)) + first_row * width : nullptr, width, kTile};
  }
  static Index elements(Index rows, Index columns) { return round_up(rows, kPadding) * round_up(columns, kTile); }
  static Matrix panels(T* data, Index rows) { return {data, kTile, round_up(rows, kPadding) * kTile}; }
  static Matrix take(Arena& arena, Index rows, Index columns) {
    return panels(arena.take<T>(elements(rows, columns)), rows);
  }

  FK_INLINE T* at(Index row, std::size_t column) const {
    return data + row * row_stride + column / kTile * panel_stride + column % kTile;
  }
};

FK_INLINE int tile_extent(Index count, Index first) { return static_cast<int>(lesser<Index>(kTile, count - first)); }

// Splitting an operand pays only where each of its numbers is used this often.
FK_INLINE bool is_worth_splitting(Index lines) { return lines >= 32; }

template <class T, bool kTransposed, bool kPaired, int kVectors>
FK_INLINE void multiply_registers(T* c, const T* a, const T* b, int depth, bool add) {
  constexpr int lanes = kLanes<T>;
  Vector<T> sums[kMicroRows][kVectors] = {};
#pragma GCC unroll 2
  for (int k = 0; k < depth; ++k, a += kTransposed ? kTile : 1, b += kTile) {
    Vector<T> columns[kVectors];
#pragma GCC unroll 3
    for (int v = 0; v < kVectors; ++v) columns[v] = load(b + v * lanes);
#pragma GCC unroll 8
    for (int r = 0; r < kMicroRows; ++r) {
      const Vector<T> factor = broadcast(a + (kTransposed ? r : r * kTile));
#pragma GCC unroll 3
      for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add<kPaired>(sums[r][v], factor, columns[v]);
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kMicroRows; ++r) {
#pragma GCC unroll 3
    for (int v = 0; v < kVectors; ++v) {
      T* to = c + r * kTile + v * lanes;
      store(to, add ? load(to) + sums[r][v] : sums[r][v]);
    }
  }
}

// c = a·b, or aᵀ·b, added to c if `add`. With `upper`, blocks of lanes below the diagonal are left out.
// With kPaired, each element of a and b is two bfloat16 numbers that are neighbours in depth.
template <bool kTransposed, bool kPaired = false, class T>
__attribute__((noinline)) void multiply_tile(T* c, const T* a, const T* b, int rows, int columns, int depth, bool add,
                                             bool upper = false) {
  constexpr int lanes = kLanes<T>, strip = kMicroVectors * lanes;
  for (int first = 0; first < columns; first += strip) {
    const int last = lesser(columns, first + strip);
    for (int row = 0; row < (upper ? last : rows); row += kMicroRows) {
      const int column = upper ? greater(first, row / lanes * lanes) : first;
      const T* a_rows = a + (kTransposed ? row : row * kTile);
      T* c_block = c + row * kTile + column;
      switch (blocks_of(last - column, lanes)) {
        case 3: multiply_registers<T, kTransposed, kPaired, 3>(c_block, a_rows, b + column, depth, add); break;
        case 2: multiply_registers<T, kTransposed, kPaired, 2>(c_block, a_rows, b + column, depth, add); break;
        default: multiply_registers<T, kTransposed, kPaired, 1>(c_block, a_rows, b + column, depth, add);
      }
    }
  }
}

struct Tile {
  Index row, column;
  int rows, columns;

  bool diagonal() const { return row == column; }
};

// c = a·b, or aᵀ·b, on the matrix unit. The tile a is split here, and b has been.
inline void multiply_by_split(float* c, const float* a, bool transposed, Split b, int rows, int columns, bool add) {
  Block room[kTileBlocks];
  const int depth = static_cast<int>(b.depth);
  const Split left =
      transposed ? split_right(room, {a, kTile, depth, rows}, 2, true) : split_left(room, {a, kTile, rows, depth});
  multiply_split(c, kTile, left, b, rows, columns, add);
}

// multiply_tile, or where that pays the matrix unit, with b in so many pieces. With none it stays in T.
template <class T>
void multiply_tiles(T* c, const T* a, bool transposed, const T* b, int rows, int columns, int depth, bool add,
                    [[maybe_unused]] int pieces) {
  if constexpr (kHasMatrixUnit<T>) {
    if (pieces && is_worth_splitting(lesser(rows, columns)) && is_worth_splitting(depth)) {
      Block room[kTileBlocks];
      return multiply_by_split(c, a, transposed, split_right(room, {b, kTile, depth, columns}, pieces), rows, columns,
                               add);
    }
  }
  (transposed ? multiply_tile<true, false, T> : multiply_tile<false, false, T>)(c, a, b, rows, columns, depth, add,
                                                                                false);
}

// One tile of a·b, or aᵀ·b, over the whole depth.
template <bool kTransposed, class T>
void multiply_deep(T* c, const Matrix<T>& a, const Matrix<T>& b, Tile tile, Index depth) {
  for (Index k = 0; k < depth; k += kTile) {
    multiply_tiles(c, kTransposed ? a.at(k, tile.row) : a.at(tile.row, k), kTransposed, b.at(k, tile.column), tile.rows,
                   tile.columns, tile_extent(depth, k), k > 0, 2);
  }
}

template <class Body>
void each_tile(Team team, Index rows, Index columns, Body body) {
  const Index down = blocks_of(rows, kTile);
  team.each(down * blocks_of(columns, kTile), [&](Index task) {
    const Index row = task % down * kTile, column = task / down * kTile;
    body(Tile{row, column, tile_extent(rows, row), tile_extent(columns, column)});
  });
}

template <bool kTransposed, class T>
void multiply(Team team, Matrix<T> c, Matrix<T> a, Matrix<T> b, Index rows, Index columns, Index depth) {
  each_tile(team, rows, columns,
            [&](Tile tile) { multiply_deep<kTransposed>(c.at(tile.row, tile.column), a, b, tile, depth); });
}

// Copies one tile of `from`, which is padded, to its mirror position in `to`, which need not be.
template <class T>
void transpose_tile(Matrix<T> to, const T* from, Tile tile) {
  for (int c = 0; c < tile.columns; c += kLanes<T>) {
    for (int r = 0; r < tile.rows; r += kLanes<T>) {
      transpose_block<T>([&](int lane) { return load(from + (r + lane) * kTile + c); },
                         [&](int lane, Vector<T> column) {
                           if (c + lane >= tile.columns) return;
                           store(to.at(tile.column + c + lane, tile.row + r), column, tile.rows - r);
                         });
    }
  }
}

}  // namespace fk::FK_PATH
