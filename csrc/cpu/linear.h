// The linear kernel in feature space: its two products, C = ZᵀZ and ZM. Z is never whole in memory. Each product packs
// bands of kTile rows as it needs them, and uses them while they are in the cache.
#pragma once

#include "common/linear.h"
#include "cpu/product.h"
#include "cpu/stages.h"

namespace fk::FK_PATH {

// Fitted to times with AVX2.
constexpr LinearCosts kLinearCosts{1, 100, 40, 200};

// body(the first of some columns, how many), for the parts of a range that lie within one panel.
template <class Body>
void each_panel(Index begin, Index end, Body body) {
  for (Index first = begin, next; first < end; first = next) {
    next = lesser(end, round_up(first + 1, kTile));
    body(first, static_cast<int>(next - first));
  }
}

template <class T>
class FeatureSpace {
  using V = Vector<T>;
  using Work = LinearWork<T, double>;
  static constexpr int kPack = std::max(kLanes<T>, kMicroRows), kSlabBands = 8;

 public:
  FeatureSpace(Arena& arena, const Dependence& call, const Slice& slice, int threads)
      : slice_(slice),
        call_(call_for(call, slice)),
        columns_(call_, kPack),
        panels_(blocks_of(columns_.total(), kTile)),
        // With few tiles of C, each thread sums all of them over rows of its own.
        parts_(columns_.area() <= 16 * kTileArea ? lesser<Index>(threads, blocks_of(slice.n, kTile)) : 1),
        splits_(kHasMatrixUnit<T> && is_half(call_.format[0]) && is_half(call_.format[1])),
        work_(arena, call_, kPack, &slice, 1, slice.room, parts_, 1),
        bands_(arena.take<T>(greater<Index>(parts_ * kSlabBands, threads) * band_elements())) {
    work_.call.result = advanced(call.result, kFormatOf<T>, slice.problem);
    work_.call.weights = advanced(call.weights, kFormatOf<T>, slice.problem);
    for (int side = 0; side < 2; ++side) {
      const Index width = call_.gradient[side] ? columns_.width[side] : 0;
      weights_[side] = Matrix<T>::take(arena, round_up(columns_.total(), kTile), width);
      pulled_[side] = arena.take<T>(threads * Matrix<T>::elements(kTile, width));
    }
  }

  void run(Team team) const {
    queue_centring(Runner{team}, work_);
    sum_moments(team);
    queue_statistic(Runner{team}, work_);
    if (call_.owner && team.rank == 0) std::fill_n(call_.owner + slice_.start, slice_.room, slice_.problem);
    if (call_.gradient[0] || call_.gradient[1]) write_gradients(team);
  }

 private:
  const Slice& slice_;
  Dependence call_;
  JointColumns columns_;
  Index panels_, parts_;
  bool splits_;  // halves need no more digits than the matrix unit's split product keeps
  Work work_;
  T* bands_;
  Matrix<T> weights_[2];  // M, whose rows are numbered as Z's columns are
  T* pulled_[2];          // a band of ZM for each thread

  // For the matrix unit, a band's tiles become left operands, and are followed by the same as right ones.
  Index band_elements() const { return (splits_ ? 2 : 1) * panels_ * kTileArea; }
  Matrix<T> band(Index number) const { return Matrix<T>::panels(bands_ + number * band_elements(), kTile); }
  static Block* blocks_at(T* tile) { return reinterpret_cast<Block*>(tile); }

  void pack_band(Matrix<T> to, Index row) const {
    for (int r = 0; r < kTile; ++r) {
      write_joint_row(
          OneThread{}, work_, 0, row + r, [&](Index column, V pack) { return store(to.at(r, column), pack), pack; },
          [&](Index column, T number) { *to.at(r, column) = number; });
    }
  }

  void split_band(Matrix<T> band) const {
    if constexpr (kHasMatrixUnit<T>) {
      for (Index panel = 0; panel < columns_.total() && splits_; panel += kTile) {
        Block* right = blocks_at(band.at(0, panels_ * kTile + panel));
        const int count = tile_extent(columns_.total(), panel);
        split_right(right, {band.at(0, panel), kTile, kTile, count}, 2);
        transpose_blocks(blocks_at(band.at(0, panel)), right, static_cast<int>(Split::count(count, kTile, 2)));
      }
    }
  }

  // Sets or adds one band's share of a tile of C. `product` stands for the whole tile of the grid that this lies in.
  void multiply_band(T* product, Matrix<T> band, Tile tile, bool adds) const {
    const int top = tile.row % kTile, left = tile.column % kTile;
    if constexpr (kHasMatrixUnit<T>) {
      if (splits_) {
        const Split rows{blocks_at(band.at(0, tile.row - top)), kTile, 2};
        const Split columns{blocks_at(band.at(0, panels_ * kTile + tile.column - left)), kTile, 2};
        return multiply_split(product, kTile, rows, columns, top + tile.rows, left + tile.columns, adds);
      }
    }
    multiply_tile<true>(product + top * kTile + left, band.at(0, tile.row), band.at(0, tile.column), tile.rows,
                        tile.columns, kTile, adds, tile.diagonal() && tile.rows == tile.columns);
  }

  // Adds a slab's share of one tile of C to a part, in double.
  void add_bands(Index part, Index count, Tile tile, bool is_first) const {
    alignas(kVectorBytes) T product[kTileArea];
    for (Index number = 0; number < count; ++number)
      multiply_band(product, band(part * kSlabBands + number), tile, number);
    for (Index row = tile.row; row < tile.row + tile.rows; ++row) {
      const Index first = tile.diagonal() ? row : tile.column;
      const T* from = product + row % kTile * kTile + first % kTile;
      double* to = work_.sums + part * columns_.area() + columns_.place(row, first);
      for (Index c = 0; c < tile.column + tile.columns - first; ++c) to[c] = from[c] + (is_first ? 0 : to[c]);
    }
  }

  // body(what is wanted of C where these panels meet), if anything is.
  template <class Body>
  void with_tile(Index row_panel, Index column_panel, Body body) const {
    const Index row = row_panel * kTile, column = greater(column_panel * kTile, columns_.begin(0));
    const int rows = tile_extent(columns_.end(1), row);
    const int count = static_cast<int>(lesser(columns_.total(), (column_panel + 1) * kTile) - column);
    if (rows > 0 && count > 0 && row_panel <= column_panel) body(Tile{row, column, rows, count});
  }

  void sum_moments(Team team) const {
    const Index bands = blocks_of(slice_.n, kTile), row_panels = blocks_of(columns_.end(1), kTile);
    const auto pack = [&](Index slot, Index number) { pack_band(band(slot), number * kTile), split_band(band(slot)); };
    const auto add = [&](Index part, Index count, Index tile, bool is_first) {
      with_tile(tile / panels_, tile % panels_, [&](Tile own) { add_bands(part, count, own, is_first); });
    };
    if (parts_ > 1) {
      return team.each(parts_, [&](Index part) {
        const Index begin = bands * part / parts_, end = bands * (part + 1) / parts_;
        for (Index first = begin; first < end && !team.stopping(); first += kSlabBands) {
          const Index count = lesser<Index>(kSlabBands, end - first);
          for (Index number = 0; number < count; ++number) pack(part * kSlabBands + number, first + number);
          for (Index tile = 0; tile < row_panels * panels_; ++tile) add(part, count, tile, first == begin);
        }
      });
    }
    for (Index first = 0; first < bands; first += kSlabBands) {
      const Index count = lesser<Index>(kSlabBands, bands - first);
      team.each(count, [&](Index number) { pack(number, first + number); });
      team.each(row_panels * panels_, [&](Index tile) { add(0, count, tile, first == 0); });
    }
  }

  // The rows of M in one panel of Z's columns.
  void write_weights(int side, Index panel) const {
    const Index width = columns_.width[side], end = lesser(panel + kTile, columns_.total());
    for (Index row = panel; row < end; ++row) {
      const auto put = [&](Index k, V pack) { store(weights_[side].at(row, k), pack); };
      if (row >= columns_.begin(side) && row < columns_.end(side)) {
        write_weight_row(OneThread{}, work_, 0, side, row, put);
      } else {
        OneThread{}.each_pack<T>(width, [&](Index k) { put(k, V{}); });
      }
    }
    for (Index k = 0; k < width; k += kTile) split_in_place(weights_[side].at(panel, k), end - panel, width - k, false);
  }

  void split_in_place(T* tile, Index rows, Index columns, bool is_left) const {
    if constexpr (kHasMatrixUnit<T>) {
      if (!splits_) return;
      alignas(kVectorBytes) T copy[kTileArea];
      std::copy_n(tile, kTileArea, copy);
      const Unsplit whole{copy, kTile, tile_extent(rows, 0), tile_extent(columns, 0)};
      is_left ? split_left(blocks_at(tile), whole) : split_right(blocks_at(tile), whole, 2);
    }
  }

  // One band of a side's ZM.
  void pull_band(Matrix<T> band, int side, int rows, Matrix<T> pulled) const {
    const Index width = columns_.width[side], begin = columns_.begin(side);
    for (Index k = 0; k < width; k += kTile) {
      each_panel(begin, columns_.end(side), [&](Index first, int depth) {
        if constexpr (kHasMatrixUnit<T>) {
          if (splits_) {
            const Index panel = first / kTile * kTile, whole = tile_extent(columns_.total(), panel);
            return multiply_split(pulled.at(0, k), kTile, {blocks_at(band.at(0, panel)), whole, 2},
                                  {blocks_at(weights_[side].at(panel, k)), whole, 2}, rows, tile_extent(width, k),
                                  first > begin);
          }
        }
        multiply_tile<false>(pulled.at(0, k), band.at(0, first), weights_[side].at(first, k), rows,
                             tile_extent(width, k), depth, first > begin);
      });
    }
  }

  void write_gradients(Team team) const {
    Runner{team}.rows<WritePulls>(work_, 1, blocks_of(columns_.total(), WritePulls::kColumns));
    team.each(2 * panels_, [&](Index task) {
      if (call_.gradient[task % 2]) write_weights(task % 2, task / 2 * kTile);
    });
    const auto pulled_of = [&](int side) {
      return Matrix<T>::panels(pulled_[side] + team.rank * Matrix<T>::elements(kTile, columns_.width[side]), kTile);
    };
    const Matrix<T> own = band(team.rank), pulled[2] = {pulled_of(0), pulled_of(1)};
    team.each(blocks_of(slice_.room, kTile), [&](Index number) {
      const Index row = number * kTile;
      if (row < slice_.n) {
        pack_band(own, row);
        for (Index k = 0; k < columns_.total(); k += kTile)
          split_in_place(own.at(0, k), kTile, columns_.total() - k, true);
        for (int side = 0; side < 2; ++side) {
          if (call_.gradient[side]) pull_band(own, side, tile_extent(slice_.n, row), pulled[side]);
        }
      }
      for (int r = 0; r < tile_extent(slice_.room, row); ++r) {
        write_linear_gradient(OneThread{}, work_, 0, row + r,
                              [&](int side, Index k) { return load(pulled[side].at(r, k)); });
      }
    });
  }
};

template <class T>
void run_linear(const Dependence& call, const Slices& slices, const Runtime& runtime) {
  const auto work = [](const Slice& slice) {
    const double width = slice.layers[0].width + slice.layers[1].width + kExtras;
    return slice.n * width * (width + kLinearCosts.element);
  };
  run_batch(
      slices.all, runtime, work,
      [&](const Slice& slice, Arena& arena, int threads) { return FeatureSpace<T>(arena, call, slice, threads); },
      [](const FeatureSpace<T>& space, Team team) { space.run(team); });
}

}  // namespace fk::FK_PATH
