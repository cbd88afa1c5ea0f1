// A group's memory, which every kernel of the pipeline takes as its argument.
#pragma once

#include <numeric>

#include "common/variance.h"
#include "cuda/input.cuh"
#include "cuda/operands.cuh"
#include "cuda/plan.cuh"

namespace fk::FK_PATH {

constexpr int kDigitBits = 11, kBins = 1 << kDigitBits;
constexpr int kMostBracketBits = 21;     // of the one large histogram that a problem beyond the budget has
constexpr Index kMostSamples = 1 << 16;  // that bracket its median
constexpr Index kMostParts = 16;         // of the row sums
constexpr Index kLeastSplitDepth = 128;  // below which a block's epilogue outweighs its product
constexpr Index kRowsPerCentreBlock = 256;

// The search for a median, among the distances' bit patterns. Bin b counts the keys from low + (b << shift) on.
struct Search {
  Count low, end;         // the keys that the bins cover
  Count positive, below;  // all distances, and those under `low`
  Count pair_complement;  // ~(i·n + j), so that the greatest is the first pair and zero is none
  int shift;
  bool done;       // `low` is the median's key, or zero if no distance is positive
  bool recounted;  // from our own product, and not from the stored tiles
};

// One side of one problem. All zero at the start.
struct SideState {
  Count largest_deviation;  // a double's bits, which order as it does, with NaN last
  Count ticket;
  double prescale, mean_norm, mean_square_norm, variance_factor;
  Search search;
};

// Which tile a block has, in a grid over a panel.
struct UpperTile : Slice {
  Index band, column_band;

  FK_DEVICE UpperTile(const Table& table, const Panel& panel, Index place)
      : Slice(panel.tiles_each ? table.slices[place / panel.tiles_each] : table.of_tile(place)) {
    const Index number = panel.tiles_each ? panel.first_tile + place % panel.tiles_each : place - first_tile;
    const Index from_end = triangle(bands()) - 1 - number, bands_after = triangle_column(from_end);
    band = bands() - 1 - bands_after;
    column_band = bands() - 1 - (from_end - triangle(bands_after));
  }

  FK_DEVICE Index row() const { return band * kTile; }
  FK_DEVICE Index column() const { return column_band * kTile; }
};

// Which band a block has, in a grid of `ways` blocks for each band that a panel's tiles touch. Its tiles are those
// from the panel's first band up to `end_column`: mirrored before the diagonal, and direct from there on.
struct PanelBand : Slice {
  Index band, way, end_column;

  static Index count(const Table& table, const Panel& panel) {
    return table.total.first_band - table.total.problem * panel.first_band;
  }

  FK_DEVICE PanelBand(const Table& table, const Panel& panel, Index ways) {
    const Index place = block() / ways, each = table.most_bands - panel.first_band;
    static_cast<Slice&>(*this) = panel.tiles_each ? table.slices[place / each] : table.of_band(place);
    band = panel.tiles_each ? panel.first_band + place % each : place - first_band;
    way = block() % ways;
    end_column = band < panel.end_band ? bands() : panel.end_band;
  }

  FK_DEVICE Index row() const { return band * kTile; }
};

template <class T>
struct Workspace {
  Dependence call;
  Table table;
  Index first_problem;  // in the whole batch
  int sides;            // 1 where y is labels
  bool keeps, library[2];
  int parts;     // of the row sums: blocks that share a band
  int splits;    // of our own Gram product: blocks that share a tile's depth
  int bin_bits;  // of a side's histogram
  Index stored_tiles, samples;
  Index slab_bands;  // of kept W, that the library multiplies at once

  Cleared cleared;
  SideState* states;
  Count *bins, *problem_tickets, *term_tickets, *band_tickets, *split_tickets, *column_tickets;
  Count* row_hashes;      // (sides, N), where the library multiplies
  double *sums, *slopes;  // slopes are (stored tiles, S, 2)

  T *centre[2], *norms[2], *norm_parts[2], *tiles[2];
  T* weight_sums[2];  // (stored tiles, 2, 64): along each tile's rows, and along its columns
  T* unfinished[2];   // the gradient's sum over the panels so far
  T* means[2];        // (problems, centre_ways(), width): parts of the mean of x − centre. The first gets their sum
  Operands<T> operands[2];
  bool* own_tiles;  // (a panel's tiles, sides): those with too many near pairs for the library's product
  T* term_tiles;    // one term's M, in the places of the stored tiles
  T *split_tiles, *vectors, *sample;
  T *strip, *pulled;  // the library's: a panel of the Gram matrix or of W, and W times X
  Term<T>* terms;

  Workspace(Arena& arena, const Dependence& whole, const Group& group, const Runtime& runtime)
      : call(call_from(whole, group.origin)),
        table(take_table(arena, group.batch)),
        first_problem(group.origin.problem),
        sides(whole.input[1] ? 2 : 1),
        keeps(group.keeps),
        library{group.library[0], group.library[1]} {
    const Slice& total = table.total;
    const std::vector<Panel> panels = group.panels();
    const Index count = call.options.terms, widest = greater(call.width[0], call.width[1]);
    const Index sweeping_bands = keeps ? total.first_band : group.panel_bands;
    stored_tiles = keeps ? total.first_tile : panels[0].tiles;
    parts = static_cast<int>(
        std::min({blocks_of(2 * kBlocksToFill, sweeping_bands * count), table.most_bands, kMostParts}));
    splits = count_splits(panels[0].tiles, widest);
    bin_bits = kDigitBits;
    while (!keeps && bin_bits < kMostBracketBits && Index{128} << bin_bits <= runtime.tile_budget) ++bin_bits;
    samples = keeps ? 0 : lesser(kMostSamples, blocks_of(total.first_entry, 256));

    take_cleared(arena, panels[0]);
    for (int side = 0; side < 2; ++side) {
      operands[side] = Operands<T>::take(arena, call, side, library[side] * total.first_band, runtime);
      centre[side] = arena.take<T>(total.problem * call.width[side]);
      means[side] = arena.take<T>(follows_variance(call, side) * total.problem * centre_ways() * call.width[side]);
      norms[side] = arena.take<T>(total.first_row);
      norm_parts[side] = arena.take<T>(operands[side].chunks * total.first_row);
      tiles[side] = arena.take<T>(side < sides ? stored_tiles * kTileArea : 0);
      weight_sums[side] = arena.take<T>(call.gradient[side] ? stored_tiles * 2 * kTile : 0);
      unfinished[side] = arena.take<T>(call.gradient[side] && !keeps ? total.first_row * call.width[side] : 0);
    }
    term_tiles = arena.take<T>(multiplies_vectors(call) ? stored_tiles * kTileArea : 0);
    own_tiles = arena.take<bool>(panels[0].tiles * sides);
    split_tiles = arena.take<T>(splits > 1 ? panels[0].tiles * sides * splits * kTileArea : 0);
    sums = arena.take<double>(parts * count * kSums * total.first_row);
    vectors = arena.take<T>(count * kRowVectors * total.first_row);
    sample = arena.take<T>(sides * samples);
    terms = arena.take<Term<T>>(total.problem * count);

    const Index band_bytes = total.first_band * kTileArea * 3 * sizeof(BFloat16);  // of W, in every problem
    slab_bands = std::clamp(keeps ? runtime.tile_budget / 8 / band_bytes : 0, group.panel_bands, table.most_bands);
    Index strip_bytes = 0, pulled_width = 0;
    for (int side = 0; side < 2; ++side) {
      if (!library[side]) continue;
      strip_bytes =
          greater<Index>(strip_bytes, total.problem * operands[side].chunks * strip_elements(panels[0]) * sizeof(T));
      if (!call.gradient[side]) continue;
      strip_bytes = greater(strip_bytes, slab_bands * total.first_band * kTileArea * operands[side].weight_bytes());
      pulled_width = greater(pulled_width, operands[side].padded_width());
    }
    strip = reinterpret_cast<T*>(arena.take<char>(strip_bytes));
    pulled = arena.take<T>(total.first_band * kTile * pulled_width);
  }

  // The blocks that share the rows, and the columns, as centres are found.
  FK_INLINE Index centre_ways() const { return blocks_of(table.most_bands * kTile, kRowsPerCentreBlock); }
  FK_INLINE Index column_groups() const { return blocks_of(call.width[0], kWarp) + blocks_of(call.width[1], kWarp); }
  FK_DEVICE T* mean_of(const Slice& slice, int side) const {
    return means[side] + slice.problem * centre_ways() * call.width[side];
  }

  FK_INLINE bool wants_slopes() const { return call.bandwidth_gradient || call.options.proportional; }
  // A problem's slopes, and how many tiles' they are.
  FK_DEVICE const double* slopes_of(const Slice& slice) const {
    return slopes + slice.first_tile * call.options.terms * 2;
  }
  FK_DEVICE Index slots_of(const Slice& slice) const { return keeps ? triangle(slice.bands()) : stored_tiles; }

  // A strip is the rectangle of a panel's bands, from its first diagonal tile to the last column.
  FK_INLINE Index strip_width(const Panel& panel) const { return (table.most_bands - panel.first_band) * kTile; }
  FK_INLINE Index strip_elements(const Panel& panel) const {
    return (panel.end_band - panel.first_band) * kTile * strip_width(panel);
  }
  FK_DEVICE Index strip_offset(const Panel& panel, const UpperTile& tile) const {
    return (tile.row() - panel.first_row()) * strip_width(panel) + tile.column() - panel.first_row();
  }

  FK_INLINE bool has_median(int side) const {
    return side < sides && call.options.median[side] && kind_of(call.options.kernel).has_bandwidth;
  }

  FK_DEVICE SideState& state(Index problem, int side) const { return states[problem * sides + side]; }
  FK_DEVICE Count* bins_of(Index problem, int side) const { return bins + ((problem * sides + side) << bin_bits); }
  FK_DEVICE Term<T>* terms_of(const Slice& slice) const { return terms + slice.problem * call.options.terms; }

  // Where a tile of the upper triangle is stored, while `panel` is.
  FK_DEVICE Index place(const Slice& slice, const Panel& panel, Index band, Index column_band) const {
    return slice.tile_number(band, column_band) + (keeps ? slice.first_tile : -panel.first_tile);
  }

  // body(the side's Input, of the right type)
  template <class Body>
  FK_DEVICE auto with_input(const Slice& slice, int side, Body body) const {
    const auto of = [&](auto element) {
      const Index width = call.width[side];
      return Input<T, decltype(element)>{
          static_cast<const decltype(element)*>(call.input[side]) + slice.first_row * width,
          centre[side] + slice.problem * width, slice.n, width, static_cast<T>(state(slice.problem, side).prescale)};
    };
    if constexpr (std::is_same_v<T, float>) {
      if (call.format[side] == Format::bfloat16) return body(of(BFloat16{}));
      if (call.format[side] == Format::float16) return body(of(Float16{}));
    }
    return body(of(T{}));
  }

  FK_DEVICE Count* hashes_of(const Slice& slice, int side) const {
    return row_hashes + side * table.total.first_row + slice.first_row;
  }

  // Each band's parts have been folded into the first by the time that the statistics read them.
  FK_DEVICE TermRows<T> rows(const Slice& slice, int term) const {
    const Index stride = table.total.first_row;
    return {sums + term * (kSums * stride) + slice.first_row, vectors + term * (kRowVectors * stride) + slice.first_row,
            stride, call.options.terms * (kSums * stride), 1};
  }

 private:
  // Where tiles are too few to fill the GPU, several blocks share each, and none goes deeper than kMostDepth.
  int count_splits(Index panel_tiles, Index widest) const {
    const Index blocks = panel_tiles * sides;
    if (blocks >= kBlocksToFill) return 1;
    const Index to_fill = lesser(blocks_of(kBlocksToFill, blocks), widest / kLeastSplitDepth);
    return static_cast<int>(greater(to_fill, blocks_of(widest, kMostDepth)));
  }

  // One piece, so that one loop clears it.
  void take_cleared(Arena& arena, const Panel& largest) {
    const Index problems = table.total.problem, count = call.options.terms;
    const Index words[] = {problems * sides * blocks_of(sizeof(SideState), sizeof(Count)),
                           problems * sides << bin_bits,
                           problems,
                           problems * count,
                           parts > 1 ? table.total.first_band * count : 0,
                           library[0] || library[1] ? sides * table.total.first_row : 0,
                           splits > 1 ? largest.tiles * sides : 0,
                           call.options.proportional ? problems * column_groups() : 0,
                           wants_slopes() ? stored_tiles * count * 2 : 0};
    Count* next = arena.take<Count>(std::accumulate(std::begin(words), std::end(words), Index{0}));
    cleared.words = next;
    states = reinterpret_cast<SideState*>(next);
    bins = next += words[0];
    problem_tickets = next += words[1];
    term_tickets = next += words[2];
    band_tickets = next += words[3];
    row_hashes = next += words[4];
    split_tickets = next += words[5];
    column_tickets = next += words[6];
    slopes = reinterpret_cast<double*>(next += words[7]);
    cleared.count = next + words[8] - cleared.words;
  }
};

// Any stored tile of a side, or for labels [same class].
template <class T>
FK_DEVICE Fragment<T> entries_of(const Workspace<T>& space, const Slice& slice, const Panel& panel, int side,
                                 Index band, Index column_band) {
  if (side < space.sides) {
    const Index place = space.place(slice, panel, lesser(band, column_band), greater(band, column_band));
    return load_tile(space.tiles[side] + place * kTileArea, column_band < band);
  }
  Fragment<T> same{};
  if (!space.call.labels) return same;
  const Index* labels = space.call.labels + slice.first_row;
  each_inside(band * kTile, column_band * kTile, slice.n, slice.n,
              [&](int r, int c, Index i, Index j) { same(r, c) = labels[i] == labels[j]; });
  return same;
}

}  // namespace fk::FK_PATH
