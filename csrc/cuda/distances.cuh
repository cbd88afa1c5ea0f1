// Stage 1: a tile of squared distances, from our own product or from the library's. Some kernels keep the Gram
// matrix itself. Both are zero on the diagonal and outside the matrix.
#pragma once

#include "cuda/workspace.cuh"

namespace fk::FK_PATH {

template <class T>
FK_DEVICE Fragment<T> off_diagonal(const Fragment<T>& entries, const UpperTile& tile) {
  Fragment<T> kept{};
  each_inside(tile.row(), tile.column(), tile.n, tile.n,
              [&](int r, int c, Index i, Index j) { kept(r, c) = i == j ? T{0} : entries(r, c); });
  return kept;
}

template <bool kDistances, class T, class Source>
FK_DEVICE Fragment<T> sum_in_chunks(const Source& rows, const Source& columns, Index begin, Index end) {
  Fragment<T> total{};
  for (Index start = begin; start < end; start += kMostDepth) {
    Fragment<T> chunk{};
    add_product<kDistances>(chunk, rows, columns, start, lesser(end, start + kMostDepth));
    total += chunk;
  }
  return total;
}

// Our own product, over the columns from `begin` to `end`. It subtracts the rows, so no pair is too near for it.
template <class T>
FK_DEVICE Fragment<T> own_distances(const Workspace<T>& space, const UpperTile& tile, int side, Index begin,
                                    Index end) {
  return space.with_input(tile, side, [&](auto x) {
    return sum_in_chunks<true, T>(ScaledRows(x, tile.row()), ScaledRows(x, tile.column()), begin, end);
  });
}

template <class T>
FK_DEVICE Fragment<T> own_gram(const Workspace<T>& space, const UpperTile& tile, int side, Index begin, Index end) {
  return space.with_input(tile, side, [&](auto x) {
    return sum_in_chunks<false, T>(centred_lines<true>(x, tile.row()), centred_lines<true>(x, tile.column()), begin,
                                   end);
  });
}

// The library's, which comes as one strip for each chunk of the columns.
template <class T>
FK_DEVICE Fragment<T> library_gram(const Workspace<T>& space, const Panel& panel, const UpperTile& tile, int side) {
  const Index chunks = space.operands[side].chunks, elements = space.strip_elements(panel);
  const T* corner = space.strip + tile.problem * chunks * elements + space.strip_offset(panel, tile);
  Fragment<T> gram{};
  for (Index chunk = 0; chunk < chunks; ++chunk) {
    gram += load_tile(corner + chunk * elements, false, space.strip_width(panel));
  }
  return gram;
}

// A tile's pairs in whose distance the Gram product has lost too many digits.
template <class T>
struct NearPairs {
  static constexpr unsigned kMost = 128;  // beyond which our own product of the whole tile costs less
  unsigned count;
  int places[kMost];
  T distances[kMost];
};

// Turns the library's Gram product into distances. Returns false, in the whole block, if too many pairs are near.
template <class T>
FK_DEVICE bool subtract_from_norms(Fragment<T>& entries, const Workspace<T>& space, const UpperTile& tile, int side) {
  NearPairs<T>& pairs = shared<NearPairs<T>>();
  if (thread() == 0) pairs.count = 0;
  const T* norms = space.norms[side] + tile.first_row;
  const Count* hashes = space.hashes_of(tile, side);
  unsigned near = 0;  // a bit for each of this thread's entries
  each_inside(tile.row(), tile.column(), tile.n, tile.n, [&](int r, int c, Index i, Index j) {
    const T both = norms[i] + norms[j];
    entries(r, c) = both - 2 * entries(r, c);
    if (!(entries(r, c) < both * space.operands[side].near_share)) return;
    entries(r, c) = 0;
    if (hashes[i] != hashes[j]) near |= 1u << (r * kQuad + c);  // equal rows, such as padding, need no more
  });
  __syncthreads();
  const unsigned first = near ? atomicAdd(&pairs.count, static_cast<unsigned>(__popc(near))) : 0;
  const auto each_near = [&](auto body) {
    unsigned number = first;
    each_entry([&](int r, int c) {
      if (near >> (r * kQuad + c) & 1 && number < pairs.kMost) body(r, c, number++);
    });
  };
  each_near([&](int r, int c, unsigned number) {
    pairs.places[number] = (fragment_row() + r) * kTile + fragment_column() + c;
  });
  __syncthreads();
  if (pairs.count == 0 || pairs.count > pairs.kMost) return pairs.count == 0;
  space.with_input(tile, side, [&](auto x) {
    for (unsigned number = warp(); number < pairs.count; number += kWarps) {
      const T exact =
          x.distance({tile.row() + pairs.places[number] / kTile, tile.column() + pairs.places[number] % kTile});
      if (lane() == 0) pairs.distances[number] = exact;
    }
  });
  __syncthreads();
  each_near([&](int r, int c, unsigned number) { entries(r, c) = pairs.distances[number]; });
  return true;
}

}  // namespace fk::FK_PATH
