// How a batch is worked through, decided on the host from its sizes and options alone.
//
// It is cut into groups, which run one after another in the same memory. A group is either neighbouring problems whose
// tiles fit the budget together, all laid out as the largest is, or one problem whose tiles don't fit.
#pragma once

#include <algorithm>

#include "common/statistics.h"
#include "cuda/cover.cuh"
#include "cuda/placement.cuh"

namespace fk::FK_PATH {

constexpr int kColumnPack = 8;  // rows are padded to these, as tensor cores' fastest kernels want whole 16 bytes

// How one side's two products are made.
struct Products {
  bool library;  // by cuBLAS, from float16 operands. Otherwise by our own, from the input itself
  // The float16 pieces of each number in the rows' operand, and in W. Two are a split product.
  int row_pieces, weight_pieces;
  Index most_depth;  // of one sum in the Gram product
  bool takes_norms;  // from that product's diagonal

  static Products of(const Dependence& call, int side, const Runtime& runtime) {
    const Options& options = call.options;
    const bool full = call.format[side] == Format::float32, linear = !kind_of(options.kernel).of_distances;
    const double least_scale = *std::min_element(options.scales, options.scales + options.terms);
    const bool may_be_narrow =
        kind_of(options.kernel).has_bandwidth && options.median[side] && (call.factors || least_scale < 0.1);
    // One rounding would be multiplied by a narrow bandwidth, or by a huge activation in the linear kernel. It would
    // also break the ties among neighbours and among resamples.
    const bool splits =
        full || may_be_narrow || linear || options.statistic == Statistic::neighbours || multiplies_vectors(call);
    const bool strict = full && !runtime.tf32;
    return {false, splits ? 2 : 1, strict || linear ? 2 : 1, strict ? kMostDepth / 4 : kMostDepth,
            strict && !linear && call.width[side] > 512};
  }
};

// The same call, for so many problems from `origin` on. Listed layers give it their widest width.
inline Dependence call_from(Dependence call, const Slice& origin, Index count) {
  const Format real = call.format[0] == Format::float64 ? Format::float64 : Format::float32;
  const Index terms = origin.problem * call.options.terms;
  const Index results = call.options.statistic == Statistic::variance ? 3 * terms : origin.problem;
  for (int side = 0; side < 2; ++side) {
    call.set_side(side, layer_of(call, side, origin.problem, origin.first_row));
    if (!call.layers[side]) continue;
    call.layers[side] += origin.problem;
    for (Index at = 0; at < count; ++at) call.width[side] = greater(call.width[side], call.layers[side][at].width);
  }
  call.factors = advanced(call.factors, real, 2 * terms);
  call.bandwidth_gradient = advanced(call.bandwidth_gradient, real, 2 * terms);
  call.weights = advanced(call.weights, real, results);
  call.result = advanced(call.result, real, results);
  call.centred = advanced(call.centred, real, origin.first_entry);
  if (call.labels) call.labels += origin.first_row;
  if (call.keep) call.keep += origin.first_row;
  if (call.owner) call.owner += origin.first_row;
  if (call.median_pairs) call.median_pairs += 4 * origin.problem;
  return call;
}

// How many problems from `first` on may share launches. Listed layers need the same formats, and are padded to the
// widest, which the polynomial kernel would notice.
inline Index count_alike(const Dependence& call, const Batch& batch, Index first) {
  constexpr Index kFreeElements = Index{1} << 26;  // of padding, which cost about as much as another group's launches
  const Index left = batch.count() - first, n = batch.size(first);
  if (!call.layers[0]) return lesser(left, Grid::kMostDeep);
  Index count = 0, widest[2] = {}, total = 0;
  for (; count < lesser<Index>(left, LayerList::kMost); ++count) {
    for (int side = 0; side < 2 && call.layers[side]; ++side) {
      const Layer &layer = call.layers[side][first + count], &leader = call.layers[side][first];
      if (layer.format != leader.format || (!kind_of(call.options.kernel).shifts && layer.width != leader.width))
        return count;
      widest[side] = greater(widest[side], layer.width), total += layer.width;
    }
    if ((count + 1) * (widest[0] + widest[1]) > 2 * total + kFreeElements / n) break;
  }
  return count;
}

struct Group {
  Dependence call;
  Batch batch;
  Slice origin;  // in the whole batch
  Cover cover;
  bool keeps;  // all of its tiles; otherwise each pass makes every slab's again
  Products products[2];

  template <class Body>
  void each_slab(Body body) const {
    for (int first = 0; first < cover.rows; first += cover.held)
      body(Slab{first, lesser(cover.held, cover.rows - first)});
  }
};

class Planner {
 public:
  Planner(const Dependence& call, const Runtime& runtime) : call_(call), runtime_(runtime) {
    const Index real = call.format[0] == Format::float64 ? 8 : 4, sides = call.input[1] ? 2 : 1;
    // A tile of each side, one of W or of M, and each term's sums along its rows and columns.
    const Index matrices = sides + (call.gradient[0] || call.gradient[1] || multiplies_vectors(call));
    tile_bytes_ = (matrices * kTileArea + call.options.terms * 6 * kTile) * real;
  }

  std::vector<Group> groups(const Batch& batch) const {
    std::vector<Group> groups;
    for (Slice origin = totals_of(batch, 0); origin.problem < batch.count();) {
      std::vector<Index> sizes = sizes_from(batch, origin.problem);
      const Slice first = origin;
      for (Index count = sizes.size(); count--;) origin = origin.next(batch.size(origin.problem + 1));
      groups.push_back(group_of(std::move(sizes), first));
    }
    return groups;
  }

 private:
  // In a prototype on an H100, bands of 128 to 512 rows were equally fast, and so were slabs of 1,024 to 4,096.
  static constexpr int kMostSlabBand = 16;
  static constexpr Index kMostWidth = 1 << 30;  // since our own product counts columns in 32 bits
  static constexpr Index kFreeTiles = 512;      // of padding, which cost less than another group's launches

  const Dependence& call_;
  const Runtime& runtime_;
  Index tile_bytes_;

  static Cover kept_cover(Index n) { return Cover::of(n, n > 1024 ? 2 : 1, true); }
  bool fits(const Cover& cover, Index problems) const {
    return problems * (cover.area() / kTileArea) * tile_bytes_ <= runtime_.tile_budget;
  }

  // Of the problems that share a group with this one.
  std::vector<Index> sizes_from(const Batch& batch, Index first) const {
    std::vector<Index> sizes;
    Index largest = 0, tiles = 0;
    for (Index count = 1, most = count_alike(call_, batch, first); count <= most; ++count) {
      const Index n = batch.size(first + count - 1);
      const Cover cover = kept_cover(largest = greater(largest, n));
      tiles += kept_cover(n).held_tiles();
      if (count > 1 && !(fits(cover, count) && count * cover.held_tiles() <= tiles + tiles / 4 + kFreeTiles)) break;
      sizes.push_back(n);
    }
    return sizes;
  }

  Group group_of(std::vector<Index> sizes, const Slice& origin) const {
    const auto [least, most] = std::minmax_element(sizes.begin(), sizes.end());
    const Index count = sizes.size(), n = *most;
    const Dependence call = call_from(call_, origin, count);
    if (greater(call.width[0], call.width[1]) > kMostWidth)
      throw std::invalid_argument("a GPU takes rows of at most 2^30 columns");
    Group group{call, *least == n ? Batch{{n}, count} : Batch{sizes, 1}, origin, kept_cover(n), false, {}};
    group.keeps = fits(group.cover, count);
    for (int band = kMostSlabBand; !group.keeps && band > 0; band /= 2) {
      group.cover = Cover::of(n, band, false);
      if (fits(group.cover, 1)) break;
    }
    // The library multiplies the padding too, but many times as fast as we do the rest.
    double pairs = -static_cast<double>(count) * group.cover.padded() * group.cover.padded() / 16;
    for (const Index size : sizes) pairs += static_cast<double>(size) * size;
    for (int side = 0; side < 2; ++side) {
      Products& products = group.products[side] = Products::of(call, side, runtime_);
      // It is one call's work that counts, so few, very wide rows stay with our product, whose blocks share the depth.
      products.library = runtime_.cublas_gemm && call.input[side] && call.format[side] != Format::float64 &&
                         pairs * lesser(call.width[side], products.most_depth) >= runtime_.library_work;
    }
    return group;
  }
};

}  // namespace fk::FK_PATH
