// Stage 2: a slab's tiles, by the library's Gram product or by our own.
#pragma once

#include "cuda/cublas.cuh"
#include "cuda/workspace.cuh"

namespace fk::FK_PATH {

// One stride can't step over both a problem's bands and the problems, so a call takes whichever are more.
inline void multiply_gram(const Runtime& runtime, const Workspace<float>& space, Slab slab, int side, Index columns) {
  const Side<float>& own = space.side[side];
  const Cover& cover = space.cover;
  const Index height = cover.band * kTile, stride = own.operand_stride(),
              small_terms = own.row_pieces == 2 ? 2 * own.width : 0;
  struct Steps {
    Index count, operand, tiles;
  };
  Steps batched{blocks_of(slab.count, cover.band), height * stride, height * cover.window()};
  Steps looped{space.problems, cover.repeated() * stride, cover.area()};
  if (looped.count > batched.count) std::swap(batched, looped);
  for (Index at = 0; at < looped.count; ++at) {
    const Matrices<const Float16> rows{own.operand + slab.first * kTile * stride + at * looped.operand, stride,
                                       batched.operand};
    multiply_in_chunks(runtime, {batched.count, height, columns, small_terms + own.width}, rows,
                       rows.from_column(small_terms / 2).transposed(),
                       Matrices<float>{own.tiles + at * looped.tiles, cover.window(), batched.tiles}, false,
                       own.most_depth, small_terms);
  }
}

constexpr int kTilePatches = kTileArea / kPatchArea;

// One of a tile's four patches.
struct Patch {
  int row, column;  // of its first entry, in the problem
  Index place;      // of that, among the tiles in memory
  bool has_pairs;

  Patch() = default;
  FK_DEVICE Patch(const Cover& cover, const Tile& tile, int number)
      : row(tile.row + number / 2 * kPatch),
        column(tile.column + number % 2 * kPatch),
        place(tile.place + Index{row - tile.row} * cover.window() + column - tile.column),
        has_pairs(!tile.is_twin && row < tile.n && column < tile.n) {}
};

// A patch of distances, or with kGram of the Gram matrix, over so many columns from `begin` on. Distances come from
// the rows' differences, so no pair is too near for them.
template <bool kGram, class T>
FK_DEVICE Fragment<T> own_product(const Workspace<T>& space, const Patch& patch, int side, Index begin = 0,
                                  Index count = INT32_MAX) {
  return space.with_input(side, [&](auto x) {
    const Index end = lesser(x.width, begin + count);
    Fragment<T> sums{};
    if constexpr (kGram) {
      add_product<true>(sums, CentredRows(x, patch.row), CentredRows(x, patch.column), begin, end);
    } else {
      add_product<true>(sums, scaled_lines<true>(x, patch.row), scaled_lines<true>(x, patch.column), begin, end,
                        SquaredDifference{});
    }
    return sums;
  });
}

// The sides that one launch takes.
struct SideRange {
  int first, count;

  template <class T, class Wanted>
  static SideRange where(const Workspace<T>& space, Wanted is_wanted) {
    const bool x = is_wanted(space.side[0]), y = space.sides == 2 && is_wanted(space.side[1]);
    return {!x, x + y};
  }
};

// What a block of our own product has: one split of the depth, of one side of a patch.
struct OwnTask {
  int split, side, number;
  Tile tile;
  Patch patch;

  OwnTask() = default;
  template <class T>
  FK_DEVICE OwnTask(const Workspace<T>& space, Slab slab, SideRange sides)
      : split(static_cast<int>(blockIdx.x % space.splits)),
        side(sides.first + static_cast<int>(blockIdx.x / space.splits % sides.count)),
        number(static_cast<int>(blockIdx.x / space.splits / sides.count % kTilePatches)),
        tile(space.tile_in_grid(slab, space.splits * sides.count * kTilePatches)),
        patch(space.cover, tile, number) {}
};

// The last of a patch's blocks adds their parts, in a fixed order.
template <class T>
FK_DEVICE void store_own_patch(const Workspace<T>& space, const OwnTask& task, Fragment<T> entries) {
  if (space.splits > 1) {
    const Index slot = (task.tile.number * kTilePatches + task.number) * space.sides + task.side;
    T* parts = space.split_patches + slot * space.splits * kPatchArea;
    store_patch(parts + task.split * kPatchArea, kPatch, entries);
    if (!arrives_last(space.split_tickets[slot], space.splits)) return;
    entries = {};
    for (int part = 0; part < space.splits; ++part) entries += load_patch(parts + part * kPatchArea, kPatch);
  }
  T* tiles = space.side[task.side].tiles;
  const Index window = space.cover.window();
  store_patch(tiles + task.patch.place, window, entries);
  if (task.tile.is_diagonal() && task.patch.row < task.patch.column)
    store_mirrored_patch(tiles + task.tile.place + kPatch * window, window, entries);
}

template <bool kGram, class T>
FK_LARGE_KERNEL(T)
store_own_tiles(FK_ARGUMENT Workspace<T> space, Slab slab, SideRange sides) {
  const OwnTask task(space, slab, sides);
  if (!task.patch.has_pairs || (task.tile.is_diagonal() && task.patch.row > task.patch.column)) return;
  OwnTask& parked = shared<OwnTask>();  // holding it through the product would spill registers
  if (thread() == 0) parked = task;
  __syncthreads();
  const Index width = space.call.width[task.side], depth = round_up(blocks_of(width, space.splits), kLayerDepth<T>);
  const Fragment<T> entries = own_product<kGram>(space, task.patch, task.side, task.split * depth, depth);
  store_own_patch(space, parked, entries);
}

template <class T>
void multiply_tiles(const Runtime& runtime, const Workspace<T>& space, Slab slab) {
  if constexpr (std::is_same_v<T, float>) {
    for (int side = 0; side < space.sides; ++side) {
      if (space.side[side].library) multiply_gram(runtime, space, slab, side, space.cover.window());
    }
  }
  const SideRange own = SideRange::where(space, [](const Side<T>& side) { return !side.library; });
  launch(runtime, space.of_distances ? store_own_tiles<false, T> : store_own_tiles<true, T>,
         space.tile_grid(slab, space.splits * own.count * kTilePatches), space, slab, own);
}

static FK_KERNEL read_norms(FK_ARGUMENT Workspace<float> space, Slab slab, SideRange sides) {
  if (thread() >= kTile * sides.count) return;
  const Side<float>& own = space.side[sides.first + thread() / kTile];
  const Tile tile = space.tile_in_grid(slab);
  const int line = thread() % kTile;
  const float norm = own.tiles[tile.place + Index{line} * (space.cover.window() + 1)];
  own.norms[space.first_padded_row() + tile.row + line] = norm / (kOperandScale * kOperandScale);
}

// Tensor cores' long sums come out a little small, which would put a floor of about 1e-5 of the norms under every
// distance. Norms from the same sums are as much too small, so that near rows are near again.
template <class T>
void take_norms(const Runtime& runtime, const Workspace<T>& space, Slab slab) {
  if constexpr (std::is_same_v<T, float>) {
    const SideRange sides =
        SideRange::where(space, [](const Side<T>& side) { return side.library && side.takes_norms; });
    for (int side = sides.first; side < sides.first + sides.count && !space.keeps; ++side) {
      multiply_gram(runtime, space, slab, side, space.cover.band * kTile);
    }
    if (sides.count) launch(runtime, read_norms, {1, slab.count, space.problems}, space, slab, sides);
  }
}

}  // namespace fk::FK_PATH
