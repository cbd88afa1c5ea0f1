// A group's memory, which every kernel of the pipeline takes as its argument.
//
// A kernel's grid has the group's problems along z. Arrays of rows give each problem `cover.padded()` of them.
#pragma once

#include "common/variance.h"
#include "cuda/input.cuh"

namespace fk::FK_PATH {

// The library's operands are (x − centre) · prescale · kOperandScale, which is under 6 · 2¹³, and so fits float16.
constexpr float kOperandScale = 0x1p13f;

// What a stored tile holds. One that our own product made is `exact`.
enum class Holds : int {
  gram,       // the operands' product, as the library wrote it
  distances,  // the same turned into distances, with equal rows at zero
  exact,      // entries that the operands are too coarse for. Our own product takes its part of the gradient
};

// The search for a median, among the distances' bit patterns. Bin b counts the keys from low + (b << shift) on.
struct alignas(16) Search {
  Count low, end;         // the keys that the bins cover
  Count positive, below;  // all distances, and those under `low`
  Count bracket;          // the first `low`, from the sample
  Count median;           // its key once the search is done, or zero if no distance is positive
  Count nearest_pair;     // see `find_median_pairs`
  int shift;
  bool done;
};

// One side of one problem. All zero at the start.
template <class T>
struct SideState {
  Search search;
  Count largest_deviation, largest_norm;  // the bits of a T, which order as it does, with NaN last
  Count ticket;
  double mean_norm, mean_square_norm;
  T prescale;
  T weight_scale, weight_constant;  // what is stored of W is W · scale + constant
  bool has_exact_tiles;
};

// What a pass sums over a tile's pairs, beside its sums along rows. With k for the pass's own kernel, l for the other,
// and g = D · ∂k/∂D, they are the sums of kl, k², l², lg, kg, D, and g times the variance's part of ∂f/∂K.
enum TileSum { kCross, kOwnSquares, kOtherSquares, kOtherBySlope, kOwnBySlope, kDistances, kVarianceBySlope };
// These are bounds on k², l² and |∂k/∂D|.
enum TileBound { kOwnBound, kOtherBound, kSlopeBound };
constexpr int kLineSums = 3;                             // the most that a pass sums along rows
constexpr int kSlopeSums = kSums, kRowSums = kSums + 2;  // beside each `Sum`, each side's row sums of g

template <class T>
struct TileTotals {
  Pack<T, 8> sums;
  Pack<T, 4> bounds;
};

// What a pass leaves of one tile, for one term.
template <class T>
struct alignas(64) TileParts {
  T along_rows[kLineSums][kTile], along_columns[kLineSums][kTile];
  TileTotals<T> totals;
};

template <class T>
struct Side : Products {
  Index width;  // padded to whole packs
  bool has_median;

  T *centre, *norms;
  T* tiles;
  // (problems, rows, width), with the rows of `pulled_row`: WX, less the exact tiles' part of diag(W1) X.
  T* pulled;

  // The rest are the library's alone.
  // (problems, cover.repeated(), width). If split, a row is four times as long: [high, low, high, high], of which the
  // first three are the Gram product's left operand and the last three its right one. So its small terms come first.
  Float16* operand;
  std::uint32_t* hashes[2];  // the halves of each row's hash
  Holds* holds;              // (problems, cover.rows, cover.reach)
  double* weight_sums;       // W1, over the tiles that it multiplies

  FK_INLINE Index operand_stride() const { return row_pieces == 2 ? 4 * width : width; }
};

template <class T>
struct Workspace {
  static constexpr int kSmallBinBits = 11, kBinBits = 15, kMostBinBits = 20;
  static constexpr int kMostSamples = 8192;
  static constexpr Index kLeastSplitDepth = 128;  // below which a block's epilogue outweighs its product

  Dependence call;
  Table table;
  Cover cover;
  Placements placed;               // all null, unless the call lists layers or leaves out rows
  Index first_problem, first_row;  // in the whole batch
  int problems;
  int sides;  // 1 where y is labels
  bool keeps;
  bool of_distances;   // as its KernelKind says, which a tile kernel has no time to look up
  bool is_median_rbf;  // on halves alone, at no more than twice the median
  int splits;          // of our own Gram product: blocks that share a patch's depth
  int bin_bits;        // of a side's histogram
  int samples;         // of pairs, that bracket a median. With none, one block has each search to itself
  Side<T> side[2];

  Cleared cleared;
  SideState<T>* states;
  Count *bins, *problem_tickets, *term_tickets, *split_tickets;

  T* split_patches;
  std::uint32_t* sample;
  Term<T>* terms;
  TileParts<T>* tile_parts;        // (tiles, S)
  TileTotals<double>* row_totals;  // (problems, S, 2, cover.rows)
  double* sums;                    // (problems, S, kRowSums, rows)
  T* vectors;                      // (problems, S, kRowVectors, rows)
  double *slopes, *weight_bounds;  // (problems, S, 2): Σ W∘D, and a bound on |W| or on a factor of M
  // The library's W, in pieces: all of the matrix if tiles are kept, and otherwise laid out as they are.
  Float16* weights;
  T* own_operand;  // W of the exact tiles, or M, laid out as tiles are
  // For the library's forms: V, with its rows repeated, and a slab's rows of MV.
  Float16* vector_operand;
  float* vector_products;

  Workspace(Arena& arena, const Group& group, const Runtime& runtime)
      : call(group.call),
        table(take_table(arena, group.batch)),
        cover(group.cover),
        placed{},
        first_problem(group.origin.problem),
        first_row(group.origin.first_row),
        problems(static_cast<int>(group.batch.count())),
        sides(call.input[1] ? 2 : 1),
        keeps(group.keeps),
        of_distances(kind_of(call.options.kernel).of_distances),
        side{} {
    if (call.layers[0] || call.keep) placed = Placements(arena, call, problems, group.origin.room);
    if (call.labels && call.keep) call.labels = placed.labels;
    const Index all_terms = Index{problems} * call.options.terms, tiles = cover.held_tiles();
    for (int number = 0; number < sides; ++number) {
      static_cast<Products&>(side[number]) = group.products[number];
      side[number].width = round_up(call.width[number], kColumnPack);
      side[number].has_median = call.options.median[number] && kind_of(call.options.kernel).has_bandwidth;
    }
    const Options& options = call.options;
    is_median_rbf = options.kernel == Kernel::rbf && side[0].has_median && side[sides - 1].has_median &&
                    !call.factors && is_half(call.format[0]) && is_half(call.format[sides - 1]) &&
                    *std::max_element(options.scales, options.scales + options.terms) <= 2;
    splits = count_splits(group.batch);
    size_search(runtime.tile_budget);
    take_cleared(arena);
    for (int number = 0; number < sides; ++number) take_side(arena, number);
    split_patches = arena.take<T>(splits > 1 ? held_patches() * splits * kPatchArea : 0);
    sample = arena.take<std::uint32_t>(Index{problems} * sides * samples);
    terms = arena.take<Term<T>>(all_terms);
    tile_parts = arena.take<TileParts<T>>(all_terms * tiles);
    row_totals = arena.take<TileTotals<double>>(all_terms * 2 * cover.rows);
    sums = arena.take<double>(all_terms * kRowSums * cover.padded());
    vectors = arena.take<T>(all_terms * kRowVectors * cover.padded());
    slopes = arena.take<double>(all_terms * 2);
    weight_bounds = arena.take<double>(all_terms * 2);
    take_weights(arena);
    const Index library_vectors = has_library_forms() ? padded_vectors() : 0;
    vector_operand = arena.take<Float16>(cover.repeated() * library_vectors);
    vector_products = arena.take<float>(cover.held * kTile * library_vectors);
  }

  FK_INLINE bool has_median() const { return side[0].has_median || side[1].has_median; }
  FK_INLINE Slab whole() const { return {0, cover.rows}; }
  FK_INLINE Index weight_stride() const { return keeps ? cover.padded() : cover.window(); }
  FK_INLINE Index weight_area() const { return keeps ? Index{cover.padded()} * cover.padded() : cover.area(); }
  FK_INLINE int library_pulled_rows() const { return keeps ? cover.padded() : cover.repeated(); }

  FK_INLINE bool has_library_forms() const { return call.options.statistic == Statistic::forms && side[0].library; }
  FK_INLINE Index padded_vectors() const { return round_up(call.vectors.count, kColumnPack); }
  // The library's M, times `entry_scale`: its high pieces, laid out as tiles are, and then its low ones.
  FK_INLINE Float16* entry_pieces() const { return reinterpret_cast<Float16*>(own_operand); }
  FK_DEVICE float entry_scale(int term) const {
    const double* bounds = weight_bounds + 2 * term;
    return static_cast<float>(lesser(kOperandScale * prescale_for(bounds[0] * bounds[1]), 0x1p126));
  }

  Index weight_bytes() const {
    Index pieces = 0;
    for (int at = 0; at < sides; ++at) {
      if (side[at].library && call.gradient[at]) pieces = greater<Index>(pieces, side[at].weight_pieces);
    }
    return pieces * problems * weight_area() * sizeof(Float16);
  }

  // For a block on each tile of a slab, or `ways` of them.
  Grid tile_grid(Slab slab, int ways = 1) const { return {Index{cover.reach} * ways, slab.count, problems}; }
  // Blocks along x, for a kernel whose blocks go through each problem's `tasks` in turn, and mostly have nothing to do.
  Index few_blocks(Index tasks) const { return lesser(tasks, blocks_of(kBlocksToFill, problems)); }

  FK_DEVICE int problem() const { return static_cast<int>(blockIdx.z); }
  FK_DEVICE const Slice& slice() const { return table.slices[problem()]; }
  FK_DEVICE int n() const { return static_cast<int>(slice().n); }
  FK_DEVICE Index first_padded_row() const { return Index{problem()} * cover.padded(); }
  FK_DEVICE Tile tile(Slab slab, int p, int t) const { return {cover, slab, problem(), n(), p, t}; }
  FK_DEVICE Tile tile_in_grid(Slab slab, int ways = 1) const {
    return tile(slab, slab.first + static_cast<int>(blockIdx.y), static_cast<int>(blockIdx.x / ways));
  }

  // body(tile), for this block's share of those of the slab that have pairs.
  template <class Body>
  FK_DEVICE void each_tile(Slab slab, Body body) const {
    for (int at = static_cast<int>(blockIdx.x); at < slab.count * cover.reach; at += static_cast<int>(gridDim.x)) {
      const Tile own = tile(slab, slab.first + at / cover.reach, at % cover.reach);
      if (!own.is_empty()) body(own);
    }
  }

  FK_DEVICE SideState<T>& state(int number) const { return states[problem() * sides + number]; }
  FK_DEVICE Count* bins_of(int number) const { return bins + (Index{problem() * sides + number} << bin_bits); }
  FK_DEVICE const T* norms(int number) const { return side[number].norms + first_padded_row(); }
  FK_DEVICE const std::uint32_t* hashes(int number, int half) const {
    return side[number].hashes[half] + first_padded_row();
  }
  FK_DEVICE Holds& flag(int number, const Tile& tile) const {
    return side[number].holds[(Index{problem()} * cover.rows + tile.p) * cover.reach + tile.t];
  }
  FK_DEVICE Holds holds(int number, const Tile& tile) const {
    return side[number].library ? flag(number, tile) : Holds::exact;
  }
  FK_DEVICE T* pulled_row(int number, Index i) const {
    const Index first = side[number].library ? Index{problem()} * library_pulled_rows() : slice().first_row;
    return side[number].pulled + (first + i) * side[number].width;
  }

  FK_DEVICE Index term_place(int term) const { return Index{problem()} * call.options.terms + term; }
  FK_DEVICE Term<T>& term(int number) const { return terms[term_place(number)]; }
  FK_DEVICE TermRows<T> rows(int term) const {
    const Index stride = cover.padded();
    return {sums + term_place(term) * kRowSums * stride, vectors + term_place(term) * kRowVectors * stride, stride, 0,
            1};
  }
  FK_DEVICE TileParts<T>& parts_of(const Tile& tile, int term) const {
    return tile_parts[tile.number * call.options.terms + term];
  }

  // The least of the side's squared bandwidths, as `scale_of` gives them.
  FK_DEVICE double least_scale(int number) const {
    double least = INFINITY;
    for (int term = 0; term < call.options.terms; ++term)
      least = lesser(least, scale_of<T>(call, problem(), term, number));
    return least;
  }

  FK_DEVICE const int* places() const { return placed.table ? placed.table[problem()].places : nullptr; }
  FK_DEVICE Layer layer(int number) const {
    return placed.table ? placed.table[problem()].layers[number] : layer_from(call, number, slice().first_row);
  }

  // body(the side's Input, of the right type)
  template <class Body>
  FK_DEVICE auto with_input(int number, Body body) const {
    const Layer own = layer(number);
    return with_format<T>(call.format[number], [&](auto element) {
      return body(Input<T, decltype(element)>{static_cast<const decltype(element)*>(own.input), places(),
                                              side[number].centre + problem() * side[number].width, slice().n,
                                              own.width, state(number).prescale});
    });
  }

 private:
  Index held_patches() const { return problems * cover.held_tiles() * (kTileArea / kPatchArea) * sides; }

  // Where our own product has too few patches to fill the GPU, several blocks share each.
  int count_splits(const Batch& batch) const {
    Index patches = 0, own_sides = 0, widest = 0;
    for (const Index n : batch.sizes) patches += batch.repeats * triangle(blocks_of(n, kPatch));
    for (int at = 0; at < sides; ++at) {
      if (!side[at].library) ++own_sides, widest = greater(widest, call.width[at]);
    }
    // Beyond the budget, a recount for the median must give the same bits, and it shares nothing.
    if (!own_sides || !keeps) return 1;
    return static_cast<int>(
        greater<Index>(1, lesser(blocks_of(kBlocksToFill, patches * own_sides), widest / kLeastSplitDepth)));
  }

  // Beyond the budget a second pass is dear, so there are bins enough for every float in a usual bracket.
  void size_search(Index budget) {
    const bool is_small = keeps && cover.rows == 1;
    const Index pairs = triangle(table.total.first_row / problems - 1);
    samples =
        is_small ? 0 : static_cast<int>(std::clamp<Index>(round_up(pairs / 16, kThreads), kThreads, kMostSamples));
    bin_bits = is_small ? kSmallBinBits : kBinBits;
    while (!keeps && bin_bits < kMostBinBits && Index{128} << bin_bits <= budget) ++bin_bits;
  }

  // They lie together, so that one loop clears them.
  void take_cleared(Arena& arena) {
    const auto lay_out = [&](auto take) {
      take(states, Index{problems} * sides);
      take(bins, has_median() ? Index{problems} * sides << bin_bits : 0);
      take(problem_tickets, problems);
      take(term_tickets, Index{problems} * call.options.terms);
      take(split_tickets, splits > 1 ? held_patches() : 0);
      for (Side<T>& own : side) take(own.holds, own.library ? Index{problems} * cover.rows * cover.reach : 0);
    };
    Index words = 0;
    const auto words_of = [](const auto* array, Index count) {
      return blocks_of(count * sizeof *array, sizeof(Count));
    };
    lay_out([&](auto*& array, Index count) { words += words_of(array = nullptr, count); });
    cleared = {arena.take<Count>(words), words};
    Count* next = cleared.words;
    lay_out([&](auto*& array, Index count) {
      array = reinterpret_cast<std::remove_reference_t<decltype(array)>>(next);
      next += words_of(array, count);
    });
  }

  void take_side(Arena& arena, int number) {
    Side<T>& own = side[number];
    const Index rows = Index{problems} * cover.padded();
    const Index pulled_rows = own.library ? Index{problems} * library_pulled_rows() : table.total.first_row;
    own.centre = arena.take<T>(problems * own.width);
    own.norms = arena.take<T>(rows);
    own.tiles = arena.take<T>(problems * cover.area());
    own.pulled = arena.take<T>(call.gradient[number] ? pulled_rows * own.width : 0);
    if (!own.library) return;
    own.operand = arena.take<Float16>(Index{problems} * cover.repeated() * own.operand_stride());
    for (std::uint32_t*& half : own.hashes) half = arena.take<std::uint32_t>(rows);
    own.weight_sums = arena.take<double>(call.gradient[number] ? rows : 0);
  }

  // Kept W is multiplied before the exact tiles' is written, so they share memory. A slab's has corners to keep zero.
  void take_weights(Arena& arena) {
    const bool has_own = call.gradient[0] || call.gradient[1] || multiplies_vectors(call);
    const Index own_bytes = has_own ? problems * cover.area() * sizeof(T) : 0;
    char* first = arena.take<char>(keeps ? greater(own_bytes, weight_bytes()) : weight_bytes());
    weights = reinterpret_cast<Float16*>(first);
    own_operand = reinterpret_cast<T*>(keeps ? first : arena.take<char>(own_bytes));
  }
};

}  // namespace fk::FK_PATH
