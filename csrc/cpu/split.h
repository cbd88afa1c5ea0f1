// Split products on the matrix unit.
//
// A float is split into two bfloat16 pieces, high and low, which together keep 16 bits of it. Then
//     a·b ≈ low(a)·high(b) + high(a)·high(b) + high(a)·low(b).
// An operand that bfloat16 holds exactly has only the high piece.
#pragma once

#include "cpu/matrix_unit.h"

namespace fk::FK_PATH {

constexpr int kSplitLines = 2 * kBlockLines;  // a product takes two Blocks of each operand's lines at once

// An operand: the rows of a left one, or the columns of a right one. A word pairs the depths k and k + 16 of its
// Block. In a left operand a Block's rows are the lines, and in a right one its columns are.
struct Split {
  Block* blocks;
  Index depth;
  int pieces;

  static Index count(Index lines, Index depth, int pieces) {
    return round_up(lines, kSplitLines) / kBlockLines * blocks_of(depth, kBlockDepth) * pieces;
  }

  // The high piece. The low one follows it.
  FK_INLINE Block* at(Index line, Index k) const {
    return blocks + (line / kBlockLines * blocks_of(depth, kBlockDepth) + k / kBlockDepth) * pieces;
  }
  Split from_line(Index line) const { return {at(line, 0), depth, pieces}; }
};

// To the nearest bfloat16. Half of the last place is added as a float, so that NaN stays NaN.
FK_INLINE Floats nearest_bfloat16(Floats value) {
  return Floats(UnsignedWords(value + Floats(UnsignedWords(value) & 0xff800000) * 0x1p-8f) & 0xffff0000);
}

// Fills a Block and, with two pieces, the next. `read(row, column, second)` gives a vector of the first numbers of a
// row's words, or of their second numbers.
template <class Read>
FK_INLINE void split_block(Block* to, int pieces, Read read) {
#pragma GCC unroll 16
  for (int row = 0; row < kBlockLines; ++row) {
    for (int column = 0; column < kBlockLines; column += kLanes<float>) {
      const Floats first = read(row, column, 0), second = read(row, column, 1);
      if (pieces == 1) {
        store(&to->words[row][column], make_pairs(first, second));
        continue;
      }
      const Floats first_high = nearest_bfloat16(first), second_high = nearest_bfloat16(second);
      store(&to[0].words[row][column], make_pairs(first_high, second_high));
      store(&to[1].words[row][column],
            make_pairs(nearest_bfloat16(first - first_high), nearest_bfloat16(second - second_high)));
    }
  }
}

// Turns Blocks of a left operand into those of a right one, or the reverse.
inline void transpose_blocks(Block* to, const Block* from, int count) {
  for (; count--; ++to, ++from) {
    for (int r = 0; r < kBlockLines; r += kLanes<float>) {
      for (int c = 0; c < kBlockLines; c += kLanes<float>) {
        transpose_block<float>([&](int lane) { return load(&from->words[r + lane][c]); },
                               [&](int lane, Floats column) { store(&to->words[c + lane][r], column); });
      }
    }
  }
}

// Part of a row-major matrix. Its rows may be read up to a whole vector.
struct Unsplit {
  const float* data;
  int stride, rows, columns;

  // Zero outside the part.
  FK_INLINE Floats at(int row, int column) const {
    if (row >= rows || column >= columns) return Floats{};
    Words lane;
    for (int number = 0; number < kLanes<float>; ++number) lane[number] = number;
    return lane < columns - column ? load(data + row * stride + column) : Floats{};
  }

  // split_block, from the corner (row, column). A word's second number lies `down` rows and `across` columns on.
  FK_INLINE void split(Block* to, int pieces, int row, int column, int down, int across) const {
    if (row + down + kBlockLines > rows || column + across + kBlockLines > columns) {
      return split_block(to, pieces, [&](int r, int c, int second) {
        return at(row + r + second * down, column + c + second * across);
      });
    }
    const float* corner = data + row * stride + column;
    split_block(to, pieces, [&](int r, int c, int second) {
      return load(corner + (r + second * down) * stride + c + second * across);
    });
  }
};

// The left operand a, in `room`.
__attribute__((noinline)) inline Split split_left(Block* room, Unsplit a) {
  const Split split{room, a.columns, 2};
  for (int line = 0; line < round_up(a.rows, kSplitLines); line += kBlockLines) {
    for (int k = 0; k < a.columns; k += kBlockDepth) a.split(split.at(line, k), 2, line, k, 0, kBlockLines);
  }
  return split;
}

// The right operand b, in `room`. With `transposed`, it is the left operand bᵀ.
__attribute__((noinline)) inline Split split_right(Block* room, Unsplit b, int pieces, bool transposed = false) {
  const Split split{room, b.rows, pieces};
  for (int k = 0; k < b.rows; k += kBlockDepth) {
    for (int line = 0; line < round_up(b.columns, kSplitLines); line += kBlockLines) {
      Block right[2];
      b.split(transposed ? right : split.at(line, k), pieces, k, line, kBlockLines, 0);
      if (transposed) transpose_blocks(split.at(line, k), right, pieces);
    }
  }
  return split;
}

// Registers 0 to 3 hold 2×2 Blocks of sums, 4 and 5 two Blocks of the left operand, and 6 and 7 two of the right one.
// The products are ordered so that each after the first loads only one operand.
FK_INLINE void add_split_products(Split left, Split right, int row, int column, Index begin, Index end) {
  const Block *upper = left.at(row, begin), *lower = left.at(row + kBlockLines, begin);
  const Block *first = right.at(column, begin), *second = right.at(column + kBlockLines, begin);
  const auto multiply = [&](int left_piece, int right_piece) {  // −1 keeps what the registers hold
    if (left_piece >= 0) MatrixUnit::load<4>(upper[left_piece].words[0], kBlockLines);
    if (right_piece >= 0) MatrixUnit::load<6>(first[right_piece].words[0], kBlockLines);
    MatrixUnit::multiply_add<0, 4, 6>();
    if (right_piece >= 0) MatrixUnit::load<7>(second[right_piece].words[0], kBlockLines);
    MatrixUnit::multiply_add<1, 4, 7>();
    if (left_piece >= 0) MatrixUnit::load<5>(lower[left_piece].words[0], kBlockLines);
    MatrixUnit::multiply_add<2, 5, 6>();
    MatrixUnit::multiply_add<3, 5, 7>();
  };
  for (Index k = begin; k < end; k += kBlockDepth) {
    multiply(left.pieces - 1, 0);
    if (left.pieces == 2) multiply(0, -1);
    if (right.pieces == 2) multiply(-1, 1);
    upper += left.pieces, lower += left.pieces, first += right.pieces, second += right.pieces;
  }
}

// One square of kSplitLines of the product, over some of the depth.
FK_INLINE void multiply_square(float* top, Index stride, Split left, Split right, int row, int column, Index begin,
                               Index end, bool add) {
  float* bottom = top + kBlockLines * stride;
  add ? MatrixUnit::load<0>(top, stride) : MatrixUnit::zero<0>();
  add ? MatrixUnit::load<1>(top + kBlockLines, stride) : MatrixUnit::zero<1>();
  add ? MatrixUnit::load<2>(bottom, stride) : MatrixUnit::zero<2>();
  add ? MatrixUnit::load<3>(bottom + kBlockLines, stride) : MatrixUnit::zero<3>();
  add_split_products(left, right, row, column, begin, end);
  MatrixUnit::store<0>(top, stride);
  MatrixUnit::store<1>(top + kBlockLines, stride);
  MatrixUnit::store<2>(bottom, stride);
  MatrixUnit::store<3>(bottom + kBlockLines, stride);
}

// c = left·right, added to c if `add`. It is written up to multiples of kSplitLines, with zeros.
// With `upper`, squares below the diagonal are left out.
__attribute__((noinline)) inline void multiply_split(float* c, Index stride, Split left, Split right, int rows,
                                                     int columns, bool add, bool upper = false) {
  const Index run = 1024 / left.pieces;  // the depths whose Blocks stay in the second-level cache meanwhile
  for (Index k = 0; k < left.depth; k += run) {
    for (int row = 0; row < rows; row += kSplitLines) {
      for (int column = upper ? row : 0; column < columns; column += kSplitLines) {
        // Later runs are summed apart, since one long float sum loses digits.
        alignas(64) float part[kSplitLines * kSplitLines];
        float* square = c + row * stride + column;
        multiply_square(k ? part : square, k ? kSplitLines : stride, left, right, row, column, k,
                        lesser(left.depth, k + run), add && !k);
        for (int at = 0; at < kSplitLines * kSplitLines && k; at += kLanes<float>) {
          float* to = square + at / kSplitLines * stride + at % kSplitLines;
          store(to, load(to) + load(part + at));
        }
      }
    }
  }
}

}  // namespace fk::FK_PATH
