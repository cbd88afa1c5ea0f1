// One side's rows as both operands of a split Gram product.
#pragma once

#include "cpu/rows.h"

namespace fk::FK_PATH {

// Holds `depth` of the columns, from any multiple of kTile on.
class SplitRows {
 public:
  static Index elements(Index n, Index depth, int pieces) {
    return 2 * Split::count(n, depth, pieces) * (sizeof(Block) / sizeof(float));
  }

  SplitRows(void* room, Index n, Index depth, int pieces)
      : left_{static_cast<Block*>(room), depth, pieces},
        right_{left_.blocks + Split::count(n, depth, pieces), depth, pieces} {}

  // Takes one tile's rows, and adds their squared norms to `norms`. Those keep all their digits.
  void fill(const Rows<float>& rows, Index row, Index first_column, float* norms) const {
    const int count = tile_extent(rows.n, row);
    alignas(kVectorBytes) float centred[kTileArea];
    for (Index panel = 0; panel < left_.depth; panel += kTile) {
      const Unsplit tile{centred, kTile, count, tile_extent(left_.depth, panel)};
      rows.write_centred(row, first_column + panel, centred);
      add_norms(tile, norms + row);
      for (int line = 0; line < round_up(count, kSplitLines); line += kBlockLines) {
        for (int k = 0; k < tile.columns; k += kBlockDepth) {
          Block* left = left_.at(row + line, panel + k);
          tile.split(left, left_.pieces, line, k, 0, kBlockLines);
          transpose_blocks(right_.at(row + line, panel + k), left, left_.pieces);
        }
      }
    }
  }

  void multiply(Tile tile, float* out, bool add) const {
    multiply_split(out, kTile, left_.from_line(tile.row), right_.from_line(tile.column), tile.rows, tile.columns, add,
                   tile.diagonal());
  }

 private:
  Split left_, right_;

  static void add_norms(Unsplit tile, float* norms) {
    for (int row = 0; row < tile.rows; row += kLanes<float>) {
      Floats sums[kLanes<float>] = {};
      for (int c = 0; c < tile.columns; c += kLanes<float>) {
#pragma GCC unroll 16
        for (int r = 0; r < kLanes<float>; ++r) {
          const Floats value = row + r < tile.rows ? load(tile.data + (row + r) * kTile + c) : Floats{};
          sums[r] += value * value;
        }
      }
      store(norms + row, load(norms + row) + sum_each<float>(sums));
    }
  }
};

}  // namespace fk::FK_PATH
