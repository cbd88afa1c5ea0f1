// How a batch is worked through, decided on the host from its sizes alone.
//
// It is cut into groups, which run one after another in the same memory. A group is either any problems whose tiles
// fit the budget together, or problems of one size whose large products go to the library, or one problem whose
// tiles don't fit. The last two are walked in panels, each a run of bands.
#pragma once

#include <algorithm>

#include "cuda/batch.cuh"

namespace fk::FK_PATH {

// The same run of bands in every problem of a group, and the upper triangle's tiles in those bands.
struct Panel {
  Index first_band, end_band;
  Index first_tile, tiles_each;  // tiles_each is 0 in a panel that holds everything, of a group that may be ragged
  Index tiles;                   // in all problems

  FK_INLINE Index first_row() const { return first_band * kTile; }
};

struct Group {
  Batch batch;
  Slice origin;     // in the whole batch
  bool keeps;       // all of its tiles; otherwise each pass makes every panel's again
  bool library[2];  // a side's products go there
  Index panel_bands;

  Panel whole() const {
    const Index most = *std::max_element(batch.sizes.begin(), batch.sizes.end());
    return {0, blocks_of(most, kTile), 0, 0, totals_of(batch, batch.count()).first_tile};
  }

  std::vector<Panel> panels() const {
    if (keeps && !library[0] && !library[1]) return {whole()};
    const Slice shape = totals_of(batch, 0);
    std::vector<Panel> panels;
    for (Index first = 0; first < shape.bands(); first += panel_bands) {
      const Index end = lesser(shape.bands(), first + panel_bands);
      const Index first_tile = shape.tile_number(first, first), each = shape.tile_number(end, end) - first_tile;
      panels.push_back({first, end, first_tile, each, each * batch.count()});
    }
    return panels;
  }
};

// The library multiplies a panel's whole rectangle, so taller panels waste more below the diagonal.
// Shorter ones take more calls through Python.
constexpr Index kMostPanelBands = 32, kLeastPanelBands = 16;

inline std::vector<Group> plan_groups(const Dependence& call, const Batch& batch, const Runtime& runtime) {
  const int real_bytes = call.format[0] == Format::float64 ? 8 : 4;
  const Index tile_bytes = (call.input[1] ? 2 : 1) * kTileArea * real_bytes;
  const Index most_tiles = runtime.tile_budget / tile_bytes;
  const auto tiles_of = [](Index n) { return triangle(blocks_of(n, kTile)); };
  const auto is_large = [&](Index count, double n, Index width) {
    return width && count * n * n * width >= runtime.library_work;
  };

  std::vector<Group> groups;
  Index open_tiles = -1;  // in the last group, if more problems of any size may join it
  for (Slice origin = totals_of(batch, 0); origin.problem < batch.count();) {
    const Index n = origin.n, tiles = tiles_of(n), bands = origin.bands();
    Index count = 1;  // of this size in a row, and within the budget
    while (origin.problem + count < batch.count() && batch.size(origin.problem + count) == n &&
           (count + 1) * tiles <= most_tiles) {
      ++count;
    }
    const bool keeps = tiles <= most_tiles;
    const bool x_large = is_large(count, n, call.width[0]), y_large = is_large(count, n, call.width[1]);
    if (!keeps || x_large || y_large) {
      const Index wanted = std::clamp(blocks_of(bands, 8), kLeastPanelBands, kMostPanelBands);
      const Index with_strip =
          tile_bytes + kTileArea * greater(6, real_bytes);  // and the library's copy of a tile of W
      const Index panel_bands = keeps ? wanted : std::clamp<Index>(runtime.tile_budget / with_strip / bands, 1, wanted);
      groups.push_back({{{n}, count}, origin, keeps, {x_large, y_large}, lesser(panel_bands, bands)});
      open_tiles = -1;
    } else if (open_tiles < 0 || open_tiles + count * tiles > most_tiles) {
      groups.push_back({{{n}, count}, origin, true, {false, false}, 0});
      open_tiles = count * tiles;
    } else {
      Batch& open = groups.back().batch;
      if (open.repeats > 1) open = {std::vector<Index>(open.repeats, open.sizes[0]), 1};
      open.sizes.insert(open.sizes.end(), count, n);
      open_tiles += count * tiles;
    }
    while (count--) origin = origin.next(batch.size(origin.problem + 1));
  }
  return groups;
}

// The same call, for the problems from `origin` on.
inline Dependence call_from(Dependence call, const Slice& origin) {
  const Format real = call.format[0] == Format::float64 ? Format::float64 : Format::float32;
  const Index terms = origin.problem * call.options.terms;
  const Index results = call.options.statistic == Statistic::variance ? 3 * terms : origin.problem;
  for (int side = 0; side < 2; ++side) {
    const Index elements = origin.first_row * call.width[side];
    call.input[side] = advanced(call.input[side], call.format[side], elements);
    call.gradient[side] = advanced(call.gradient[side], gradient_format(call.format[side]), elements);
  }
  call.factors = advanced(call.factors, real, 2 * terms);
  call.bandwidth_gradient = advanced(call.bandwidth_gradient, real, 2 * terms);
  call.weights = advanced(call.weights, real, results);
  call.result = advanced(call.result, real, results);
  call.centred = advanced(call.centred, real, origin.first_entry);
  if (call.labels) call.labels += origin.first_row;
  if (call.used) call.used += origin.problem;
  if (call.owner) call.owner += origin.first_row;
  if (call.median_pairs) call.median_pairs += 2 * origin.problem;
  return call;
}

}  // namespace fk::FK_PATH
