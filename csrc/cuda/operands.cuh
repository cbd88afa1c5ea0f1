// One side's centred rows, as the library multiplies them. Each problem's are padded with zeros to whole bands.
//
// For tensor cores a float is split into two bfloat16 pieces, high and low, which together keep 16 bits of it. Then
//     a·b ≈ high(a)·low(b) + low(a)·high(b) + high(a)·high(b),
// which is one product of three times the depth. It serves rows of any format and any mean.
#pragma once

#include "cuda/input.cuh"

namespace fk::FK_PATH {

struct Pieces {
  BFloat16 high, low;

  FK_DEVICE explicit Pieces(float value)
      : high(nearest_bfloat16(value)), low(nearest_bfloat16(value - widened(high))) {}

  // As part of a left operand, or of a right one. The small products come first, where they are rounded least.
  FK_DEVICE void store_left(BFloat16* to, Index step) const { to[0] = high, to[step] = low, to[2 * step] = high; }
  FK_DEVICE void store_right(BFloat16* to, Index step) const { to[0] = low, to[step] = high, to[2 * step] = high; }
};

template <class T>
struct Operands {
  // For the Gram product, (problems, chunks, rows, chunk_width). If split, a row holds [high, low, high, high], of
  // which the first three are the left operand and the last three the right one.
  void* for_gram;
  // For WX, (bands, 64, padded_width). If split, each band comes three times, as a right operand.
  void* for_gradient;
  Index chunks, chunk_width;  // of the columns. Each chunk is summed apart
  bool gram_split, gradient_split;
  T near_share;  // of two squared norms, below which a distance from the Gram product has lost too many digits

  // Tensor cores round their sums towards zero, by about 2⁻²⁵ for each 16 columns. Float32 without TF32 is promised
  // more digits than halves are, so its sums are shorter and more of its pairs are near. Its WX is not split, since
  // the gradient between close rows needs all of their digits, and the host can't know that there are none.
  static Operands take(Arena& arena, const Dependence& call, int side, Index bands, const Runtime& runtime) {
    const bool split = bands && runtime.tensor_cores && std::is_same_v<T, float>;
    const bool strict = call.format[side] == Format::float32 && !runtime.tf32;
    Operands own{};
    own.gram_split = split, own.gradient_split = split && !strict;
    own.near_share = !split ? Real<T>::kNear : strict ? 4 * kNearWhenSplit : kNearWhenSplit;
    own.chunks = blocks_of(call.width[side], split && strict ? kMostDepth / 4 : kMostDepth);
    own.chunk_width = own.chunks ? round_up(blocks_of(call.width[side], own.chunks), kAlignment) : 0;
    const Index elements = bands * kTile * own.padded_width();
    if (bands) own.for_gram = arena.take<char>(elements * (split ? 4 * sizeof(BFloat16) : sizeof(T)));
    if (bands && call.gradient[side]) own.for_gradient = arena.take<char>(elements * own.weight_bytes());
    return own;
  }

  FK_INLINE Index padded_width() const { return chunks * chunk_width; }
  Index weight_bytes() const { return gradient_split ? 3 * sizeof(BFloat16) : sizeof(T); }

  // Column k of a chunk, in row i of the problem whose `bands` start at `first_band`.
  FK_DEVICE void store(Index first_band, Index bands, Index i, Index chunk, Index k, T value) const {
    const Index gram_row = (first_band * chunks + chunk * bands) * kTile + i, column = chunk * chunk_width + k;
    if constexpr (std::is_same_v<T, float>) {
      if (gram_split) {
        const Pieces pieces(value);
        BFloat16* to = static_cast<BFloat16*>(for_gram) + 4 * gram_row * chunk_width + k;
        pieces.store_left(to, chunk_width);
        to[3 * chunk_width] = pieces.high;
        if (gradient_split && for_gradient) {
          const Index row = 3 * (first_band + i / kTile) * kTile + i % kTile;
          pieces.store_right(static_cast<BFloat16*>(for_gradient) + row * padded_width() + column,
                             kTile * padded_width());
        }
      }
    }
    if (!gram_split) static_cast<T*>(for_gram)[gram_row * chunk_width + k] = value;
    if (!gradient_split && for_gradient)
      static_cast<T*>(for_gradient)[(first_band * kTile + i) * padded_width() + column] = value;
  }

 private:
  static constexpr Index kAlignment = 8;  // tensor cores' fastest kernels want rows of whole 16 bytes
};

}  // namespace fk::FK_PATH
