// Mends the library's tiles where its operands or its sums have too few digits. Most calls have none to mend, and
// their few blocks return at once.
#pragma once

#include "cuda/distances.cuh"
#include "cuda/entries.cuh"
#include "cuda/operands.cuh"

namespace fk::FK_PATH {

// Below this squared norm, float16's subnormals have taken digits from a row or from a difference of rows.
FK_DEVICE float faint_norm(const Side<float>& side) {
  return side.width * (side.row_pieces == 2 ? 0x1p-46f : 0x1p-56f);
}

template <class T>
FK_DEVICE T typical_norm(const Workspace<T>& space, int side) {
  return rough_median<9>([&](int number) { return space.norms(side)[sample_row(number, space.n())]; });
}

// A distance from the Gram product is off by a part of its rows' squared norms, so it is coarse under some share of
// them. That matters only where the bandwidth is narrow too. Under an eighth of the norms, the kernel of other pairs
// is so small that the near ones make up the gradient.
class Nearness {
 public:
  FK_DEVICE Nearness(const Workspace<float>& space, int side)
      : share_(space.side[side].row_pieces == 2 ? 0x1p-5f : 0x1p-7f), faint_(faint_norm(space.side[side])), floor_(0) {
    if (!kind_of(space.call.options.kernel).has_bandwidth) return;
    const SideState<float>& state = space.state(side);
    // The median itself must not be a coarse distance, whatever the scales.
    const double bandwidth = space.side[side].has_median
                                 ? lesser(space.least_scale(side), 1.0) * number_of<float>(state.search.bracket)
                                 : space.least_scale(side) * state.prescale * state.prescale;
    floor_ = static_cast<float>(lesser(8 * share_ * bandwidth, 0x1p100));
    // The host has split the operand for a narrow multiple of the median, but can't know that a given bandwidth is.
    if (space.side[side].row_pieces == 2 || space.side[side].has_median) return;
    if (8 * bandwidth < typical_norm(space, side)) faint_ = INFINITY;
  }

  FK_DEVICE bool is_near(float distance, float norms) const {
    return std::fmax(distance, floor_) < share_ * norms + faint_;
  }

 private:
  float share_, faint_, floor_;
};

FK_DEVICE bool has_near_pairs(const Workspace<float>& space, const Tile& tile, int side, const Nearness& nearness) {
  constexpr int kRun = 8;
  const Runs<float> entries({space, tile, side, Holds::gram}, tile);
  const TileLines<float> norms = entries.norm_terms;
  if (!nearness.is_near(0, 2 * join_block<Larger>(norms.rows[thread()]))) return false;  // of rows and columns
  const Mask mask(tile, true);
  int found = 0;
  each_run<kRun>(0, tile.rows(), [&](int first) {
    const Fragment<float, kRun> distances = entries.run<kRun>(first);
    each_entry<kRun>([&](int r, int c) {
      found |= mask.has(first + r, c) && nearness.is_near(distances(r, c), norms.row(first, r) + norms.column(c));
    });
  });
  return join_block<Larger>(found);
}

// A patch's near pairs of different rows.
struct NearPairs {
  static constexpr unsigned kMost = 128;  // beyond which our own product of the whole patch costs less
  unsigned count;
  int places[kMost];
};

// Turns a patch of the Gram product into distances. Returns whether any had to come from the rows' difference.
FK_DEVICE bool mend_patch(const Workspace<float>& space, const Tile& tile, const Patch& patch, int side,
                          const Nearness& nearness) {
  NearPairs& pairs = shared<NearPairs>();
  __syncthreads();  // the last patch's readers are done
  if (thread() == 0) pairs.count = 0;
  __syncthreads();
  const Side<float>& own = space.side[side];
  const Entries<float> entries(space, tile, side, Holds::gram);
  const float* norms = space.norms(side);
  const std::uint32_t *low = space.hashes(side, 0), *high = space.hashes(side, 1);
  Fragment<float> distances{};
  each_inside(patch.row, patch.column, tile.n, tile.n, [&](int r, int c, Index i, Index j) {
    if (low[i] == low[j] && high[i] == high[j]) return;  // equal rows, such as padding, need no more
    const float distance = entries.at(tile, static_cast<int>(i - tile.row), static_cast<int>(j - tile.column));
    distances(r, c) = std::fmax(distance, Real<float>::kLeast);
    if (!nearness.is_near(distance, norms[i] + norms[j])) return;
    const unsigned number = atomicAdd(&pairs.count, 1u);
    if (number < pairs.kMost) pairs.places[number] = (fragment_row() + r) * kPatch + fragment_column() + c;
  });
  __syncthreads();
  const unsigned count = pairs.count;
  float* corner = own.tiles + patch.place;
  if (count > pairs.kMost) distances = own_product<false>(space, patch, side);
  store_patch(corner, space.cover.window(), distances);
  __syncthreads();  // the patch is stored, and its near pairs can be written over
  for (unsigned number = warp(); number < count && count <= pairs.kMost; number += kWarps) {
    const int row = pairs.places[number] / kPatch, column = pairs.places[number] % kPatch;
    const float exact =
        space.with_input(side, [&](auto x) { return x.distance({patch.row + row, patch.column + column}); });
    if (lane() == 0) corner[Index{row} * space.cover.window() + column] = exact;
  }
  return count > 0;
}

FK_DEVICE void flag_tile(const Workspace<float>& space, const Tile& tile, int side, Holds holds) {
  if (thread() != 0) return;
  space.flag(side, tile) = holds;
  if (holds == Holds::exact) space.state(side).has_exact_tiles = true;
}

static FK_LONE_KERNEL mend_distances(FK_ARGUMENT Workspace<float> space, Slab slab, SideRange sides) {
  const int side = sides.first + static_cast<int>(blockIdx.y);
  const Nearness nearness(space, side);
  if (!nearness.is_near(0, 2 * number_of<float>(space.state(side).largest_norm))) return;
  space.each_tile(slab, [&](const Tile& tile) {
    if (!has_near_pairs(space, tile, side, nearness)) return;
    bool is_exact = false;
#pragma unroll 1
    for (int number = 0; number < kTilePatches; ++number) {
      const Patch patch(space.cover, tile, number);
      if (patch.has_pairs) is_exact |= mend_patch(space, tile, patch, side, nearness);
    }
    flag_tile(space, tile, side, is_exact ? Holds::exact : Holds::distances);
  });
}

// The Gram matrix itself is made again by our own product where one huge cell has left most rows faint.
static FK_LONE_KERNEL mend_gram(FK_ARGUMENT Workspace<float> space, Slab slab, SideRange sides) {
  const int side = sides.first + static_cast<int>(blockIdx.y);
  int majority = 0;
  WholeBlock{}.each(space.n(), [&](Index i) {
    const float norm = space.norms(side)[i];
    majority += norm == 0 ? 0 : norm < faint_norm(space.side[side]) ? 1 : -1;
  });
  if (join_block<Add>(majority) <= 0) return;
  space.each_tile(slab, [&](const Tile& tile) {
#pragma unroll 1
    for (int number = 0; number < kTilePatches; ++number) {
      const Patch patch(space.cover, tile, number);
      if (!patch.has_pairs) continue;
      store_patch(space.side[side].tiles + patch.place, space.cover.window(), own_product<true>(space, patch, side));
    }
    flag_tile(space, tile, side, Holds::exact);
  });
}

template <class T>
void mend_tiles(const Runtime& runtime, const Workspace<T>& space, Slab slab) {
  if constexpr (std::is_same_v<T, float>) {
    const SideRange sides = SideRange::where(space, [](const Side<T>& side) { return side.library; });
    launch(runtime, space.of_distances ? mend_distances : mend_gram,
           {space.few_blocks(Index{slab.count} * space.cover.reach), sides.count, space.problems}, space, slab, sides);
  }
}

}  // namespace fk::FK_PATH
