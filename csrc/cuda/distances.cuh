// Stage 1: a tile of squared distances, from either source of its Gram product.
#pragma once

#include "cuda/workspace.cuh"

namespace fk::FK_PATH {

// Tensor cores round their sums towards zero, so their distances lose digits sooner than Real<float>::kNear allows.
constexpr float kNearOnTensorCores = 0x1p-7f;

// Our own product, over the depths from `begin` to `end`.
template <class T>
FK_DEVICE Fragment<T> own_gram(const Input<T>& x, const UpperTile& tile, Index begin, Index end) {
  Fragment<T> gram{};
  for (Index start = begin; start < end; start += kMostDepth) {
    Fragment<T> chunk{};
    add_product(chunk, InputLines<T, true>(x, tile.row()), InputLines<T, true>(x, tile.column()), start,
                lesser(end, start + kMostDepth));
    gram += chunk;
  }
  return gram;
}

// The library's, which comes as one strip for each chunk of the depth.
template <class T>
FK_DEVICE Fragment<T> library_gram(const Workspace<T>& space, const Panel& panel, const UpperTile& tile, int side) {
  const Index chunks = space.depth_chunks(side), elements = space.strip_elements(panel);
  const T* corner = space.strip + tile.problem * chunks * elements + space.strip_offset(panel, tile);
  Fragment<T> gram{};
  for (Index chunk = 0; chunk < chunks; ++chunk) {
    gram += load_tile(corner + chunk * elements, false, space.strip_width(panel));
  }
  return gram;
}

// Zero on the diagonal and outside the matrix. The linear kernel keeps the Gram matrix itself.
template <class T>
FK_DEVICE Fragment<T> distances_from(const Fragment<T>& gram, const Workspace<T>& space, const UpperTile& tile,
                                     int side) {
  const bool linear = space.call.options.kernel == Kernel::linear;
  const bool tensor_cores = space.state(tile.problem, side).library && space.library_digits(side);
  const T threshold = tensor_cores ? kNearOnTensorCores : Real<T>::kNear;
  const T* norms = space.norms[side] + tile.first_row;
  Fragment<T> distances{};
  unsigned near = 0;
  each_inside(tile.row(), tile.column(), tile.n, tile.n, [&](int r, int c, Index i, Index j) {
    if (i == j) return;
    const T both = norms[i] + norms[j];
    distances(r, c) = linear ? gram(r, c) : both - 2 * gram(r, c);
    if (!linear && distances(r, c) < both * threshold) near |= 1u << (r * kQuad + c);
  });
  // Pairs that lost too many digits are taken in turn by the whole warp.
  const Input<T> x = space.input(tile, side);
  for (unsigned lanes; (lanes = __ballot_sync(kWholeWarp, near != 0));) {
    const int owner = __ffs(lanes) - 1, entry = __ffs(__shfl_sync(kWholeWarp, near, owner)) - 1;
    const int owner_thread = warp() * kWarp + owner;
    const T exact = x.distance({tile.row() + owner_thread / kRowLanes * kQuad + entry / kQuad,
                                tile.column() + owner_thread % kRowLanes * kQuad + entry % kQuad});
    if (lane() != owner) continue;
    near &= near - 1;
    each_entry([&](int r, int c) { distances(r, c) = r * kQuad + c == entry ? exact : distances(r, c); });
  }
  return distances;
}

}  // namespace fk::FK_PATH
