// Stage 6: W = ∂f/∂D, summed over the scales. It goes straight into an operand of the gradient's product: the
// library's, in float16 pieces, or for exact tiles our own.
#pragma once

#include "cuda/families.cuh"

namespace fk::FK_PATH {

// The variance's W has a further part, and needs more registers.
template <class T>
struct WithVariance : General<T> {
  static constexpr int kResident = 1;
};

// Makes one side's W of a tile, scaled, a run at a time. The whole block makes it.
template <class Family, class T = typename Family::Real>
class Weigher {
  static constexpr int kRun = Family::kRun;

 public:
  FK_DEVICE Weigher(const Workspace<T>& space, const Tile& tile, int side, bool both_halves)
      : space_(space),
        tile_(tile),
        side_(side),
        sides_(space, tile, side),
        first_offsets_(Family::kGeneral ? TileLines<T>{}
                                        : staged_lines<2>(space.rows(0).vector(kOffsetX + side), tile)),
        mask_(tile, both_halves),
        first_(space.term(0), side),
        scale_(space.state(side).weight_scale),
        constant_(space.state(side).weight_constant) {
    __syncthreads();  // the lines are staged
  }

  FK_DEVICE bool is_exact() const { return sides_.own.holds == Holds::exact; }

  // It is zero where there is no pair, and everywhere unless `is_wanted`.
  FK_DEVICE Fragment<T, kRun> run(int first, bool is_wanted = true) const {
    const RunPair<T, kRun> runs = sides_.run(first);
    Fragment<T, kRun> weights{};
    if constexpr (Family::kGeneral) {
#pragma unroll 1
      for (int term = 0; term < space_.call.options.terms; ++term) {
        add_term(weights, term, Coefficients(space_.term(term), side_), runs, first);
      }
    } else {
      add_term(weights, 0, first_, runs, first);
    }
    const T least = is_wanted ? sides_.own.least : T{INFINITY};
    each_entry<kRun>([&](int r, int c) {  // equal rows pull nowhere
      const T weight = weights(r, c) * scale_ + constant_;
      weights(r, c) = mask_.has(first + r, c) & (runs.own(r, c) > least) ? weight : T{0};
    });
    return weights;
  }

 private:
  struct Coefficients {
    Radial<T> own, other;
    T cross, self;

    FK_DEVICE Coefficients(const Term<T>& term, int side)
        : own(term.radial[side]), other(term.radial[1 - side]), cross(term.cross), self(term.self[side]) {}
  };

  const Workspace<T>& space_;
  const Tile& tile_;
  int side_;
  BothSides<Family> sides_;
  TileLines<T> first_offsets_;
  Mask mask_;
  Coefficients first_;
  T scale_, constant_;

  FK_DEVICE void add_term(Fragment<T, kRun>& weights, int term, const Coefficients& by, const RunPair<T, kRun>& runs,
                          int first) const {
    const auto lines = [&](int which) { return lines_of(space_.rows(term).vector(which), tile_); };
    const TileLines<T> u = Family::kGeneral ? lines(kOffsetX + side_) : first_offsets_;
    const auto add = [&](auto variance_part) {
      each_kernel_pair<Family>(space_, side_, by.own, by.other, runs, [&](int r, int c, KernelValue<T> k, T l) {
        weights(r, c) +=
            variance_part(r, c, l, entry_gradient(by.cross, by.self, k.value, l, u.row(first, r), u.column(c))) *
            k.slope;
      });
    };
    if constexpr (std::is_same_v<Family, WithVariance<T>>) {
      const TileLines<T> e = lines(kInfluence), b = lines(kRowY - side_);
      add([&](int r, int c, T l, T rest) {
        return rest + variance_gradient(static_cast<T>(tile_.n - 2), l, e.row(first, r), e.column(c), b.row(first, r),
                                        b.column(c));
      });
    } else {
      add([](int, int, T, T rest) { return rest; });
    }
  }
};

// Into the operand of our own product.
template <class T, int kRun>
FK_DEVICE void store_run(const Workspace<T>& space, const Tile& tile, int first, const Fragment<T, kRun>& run) {
#pragma unroll
  for (int r = 0; r < kRun; ++r) {
    run.rows[r].store(space.own_operand + tile.place + Index{first + r} * space.cover.window() + lane_column());
  }
}

// Diagonal tiles get both halves.
template <class Family, class T = typename Family::Real>
FK_FAMILY_KERNEL(Family)
write_exact_weights(FK_ARGUMENT Workspace<T> space, Slab slab, int side) {
  constexpr int kRun = Family::kRun;
  if (space.side[side].library && !space.state(side).has_exact_tiles) return;
  space.each_tile(slab, [&](const Tile& tile) {
    if (space.holds(side, tile) != Holds::exact) return;
    const Weigher<Family> weigher(space, tile, side, true);
    each_run<kRun>(0, tile.rows(), [&](int first) { store_run(space, tile, first, weigher.run(first)); });
    __syncthreads();  // the lines are free
  });
}

// Where W has few values, as with labels and a wide kernel, whole blocks of it would round the same way, and their
// errors would add up along a row. So one piece is rounded up or down at random, in proportion to how near each is.
// The random bits depend on the entry's place alone.
class Dither {
 public:
  FK_DEVICE Dither(const Tile& tile, int first) {
#pragma unroll
    for (int c = 0; c < kQuad; ++c)
      of_column_[c] = ((tile.column + lane_column() + c) * kGolden + (tile.row + first) * kSilver) >> kShift;
  }

  FK_DEVICE float rounded(float value, int r, int c) const {
    const std::uint32_t noise = of_column_[c] ^ (r * kGolden >> kShift);
    return bits_as<float>((bits_as<std::uint32_t>(value) + noise) & ~0u << kDroppedBits);
  }

 private:
  static constexpr int kDroppedBits = 24 - kFloat16Digits, kShift = 32 - kDroppedBits;
  static constexpr std::uint32_t kGolden = 0x9e3779b9, kSilver = 0x6a09e667;  // the fractions of two irrationals
  std::uint32_t of_column_[kQuad];
};

// Some rows of a tile of W, on their way to its mirror image. They fill 32 KB, so a split W passes in two halves.
template <int kPieces, int kRun>
struct Turned {
  static constexpr int kRows = kTile / kPieces, kRuns = kRows / kRun;
  Pack<Float16, kRun> of[kPieces][kTile][kRuns];

  // Swizzled, so that neither a run's stores nor a column's loads meet a bank twice.
  FK_DEVICE Pack<Float16, kRun>& at(int piece, int column, int run) {
    return of[piece][column][run ^ column / kQuad % 8];
  }

  FK_DEVICE void store(Float16* corner, unsigned stride, Index piece_step) {
    constexpr int columns_at_once = kThreads / kRuns;
    const int run = thread() % kRuns;
#pragma unroll
    for (int step = 0; step < kPieces * kTile / columns_at_once; ++step) {
      const int piece = step * columns_at_once / kTile, column = step * columns_at_once % kTile + thread() / kRuns;
      at(piece, column, run).store(corner + piece * piece_step + (column * stride + run * kRun));
    }
  }
};

// Kept tiles give all of W, so that one product takes it. A slab gives its own tiles, and is multiplied both ways.
// W's rows are summed as they were rounded, so that the gradient's two terms cancel exactly.
template <class Family, int kPieces>
FK_FAMILY_KERNEL(Family)
write_weights(FK_ARGUMENT Workspace<float> space, Slab slab, int side) {
  constexpr int kRun = Family::kRun;
  const Tile tile = space.tile_in_grid(slab);
  if (tile.is_empty()) return;
  const bool is_whole = space.keeps && tile.is_diagonal(), mirrors = space.keeps && !tile.is_diagonal();
  const Weigher<Family> weigher(space, tile, side, space.keeps);
  const auto stride = static_cast<unsigned>(space.weight_stride());
  const Index piece_step = space.problems * space.weight_area();
  Float16* matrix = space.weights + space.problem() * space.weight_area();
  Float16* corner = (space.keeps ? matrix + Index{tile.row} * stride + tile.column : matrix + tile.place);
  auto& turned = shared<Turned<kPieces, kRun>>();
  auto& columns = shared<ColumnSums<float, 1>>();
  columns.clear();
#pragma unroll 1
  for (int begin = 0; begin < kTile; begin += turned.kRows) {
    each_run<kRun>(begin, begin + turned.kRows, [&](int first) {
      const Fragment<float, kRun> weights = weigher.run(first, !weigher.is_exact());
      const Dither dither(tile, first);
      Pack<float, kRun> row_sums{};
      Quad<float> column_sums{};
      Quad<Float16> across[kPieces][kRun];
      Pack<Float16, kRun> down[kPieces][kQuad];
      each_entry<kRun>([&](int r, int c) {
        const Pieces pieces(kPieces == 1 ? dither.rounded(weights(r, c), r, c) : weights(r, c));
        float rounded = 0;
#pragma unroll
        for (int piece = 0; piece < kPieces; ++piece) {
          const Float16 half = across[piece][r].at[c] = down[piece][c].at[r] = piece ? pieces.low : pieces.high;
          rounded = piece ? rounded + widened(half) : widened(half);
        }
        row_sums.at[r] += rounded, column_sums.at[c] += rounded;
      });
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
#pragma unroll
        for (int r = 0; r < kRun; ++r)
          across[piece][r].store(corner + piece * piece_step + ((first + r) * stride + lane_column()));
#pragma unroll
        for (int c = 0; c < kQuad; ++c) turned.at(piece, lane_column() + c, (first - begin) / kRun) = down[piece][c];
      }
      store_joined<Add>(row_sums, space.parts_of(tile, 0).along_rows[0] + first);
      if (!is_whole) columns.add(0, column_sums);  // or its rows have all of their entries
    });
    __syncthreads();  // the turned rows and the columns' parts are whole
    if (mirrors) turned.store(matrix + Index{tile.column} * stride + tile.row + begin, stride, piece_step);
    if (kPieces > 1) __syncthreads();  // the turned rows are free
  }
  columns.store(space.parts_of(tile, 0).along_columns);
}

inline void write_library_weights(const Runtime& runtime, const Workspace<float>& space, Slab slab, int side) {
  const auto write = [&](auto family) {
    using Family = decltype(family);
    const auto kernel = space.side[side].weight_pieces == 2 ? write_weights<Family, 2> : write_weights<Family, 1>;
    launch(runtime, kernel, space.tile_grid(slab), space, slab, side);
  };
  const Options& options = space.call.options;
  if (options.statistic == Statistic::variance) return write(WithVariance<float>{});
  options.terms > 1 ? write(General<float>{}) : with_family(space, write);
}

}  // namespace fk::FK_PATH
