// Stage 1: each side's centre, prescale and squared norms, and the library's operand.
#pragma once

#include "cuda/workspace.cuh"

namespace fk::FK_PATH {

template <class T>
FK_DEVICE Count key_of(T number) {
  return static_cast<Count>(bits_as<std::make_unsigned_t<typename Real<T>::Bits>>(number));
}

template <class T>
FK_DEVICE T number_of(Count key) {
  return bits_as<T>(static_cast<std::make_unsigned_t<typename Real<T>::Bits>>(key));
}

// Halves go into one float16 piece as they are, but their difference from a centre is rounded unless the two are close.
// So with `prefers_zero`, a column whose centre is small beside its spread is left where it is.
template <class T, class Element>
FK_DEVICE T find_centre(const Input<T, Element>& x, Index column, KernelKind kind, bool prefers_zero, T& dropped) {
  if (!kind.shifts) return dropped = std::abs(x.at(0, column)), 0;
  const T centre = robust_centre(x.n, [&](Index i) { return x.at(i, column); });
  if (prefers_zero &&
      std::abs(centre) <= 2 * robust_centre(x.n, [&](Index i) { return std::abs(x.at(i, column) - centre); })) {
    dropped = std::abs(centre);
    return 0;
  }
  if (kind.of_distances) return centre;
  // The linear kernel's entries move with the centre, so it takes a trimmed mean, of at most 256 evenly spaced rows.
  const Index step = blocks_of(x.n, 256);
  TrimmedSum<T> deviations{};
#pragma unroll 8
  for (Index i = 0; i < x.n; i += step) deviations.add(x.at(i, column) - centre);
  return centre + deviations.sum / blocks_of(x.n, step);
}

// The grid's threads take a column each, for its centre. Its teams take a row each, for the largest deviation from
// the first row. Centres that were dropped count as deviations, so no centred element is over three times the largest.
template <class T>
FK_KERNEL find_extents(FK_ARGUMENT Workspace<T> space) {
  const int side = static_cast<int>(blockIdx.y);
  const Side<T>& own = space.side[side];
  space.with_input(side, [&](auto x) {
    const Index column = block() * kThreads + thread();
    T dropped = 0;
    if (column < own.width) {
      const KernelKind kind = kind_of(space.call.options.kernel);
      const T centre =
          column < x.width ? find_centre(x, column, kind, own.library && own.row_pieces == 1, dropped) : T{0};
      own.centre[space.problem() * own.width + column] = centre_in<T>(space.call.format[side], centre);
    }
    const RowTeam team(space.call.width[side]);
    auto largest = bits_as<typename Real<T>::Bits>(dropped);
    team.each_pack(team.row < x.n ? x.width : 0, has_whole_packs(x.data, x.width), [&](Index k, auto whole) {
      constexpr bool kWhole = decltype(whole)::value;
      const Columns<T> values = x.template columns<kWhole>(team.row, k), first = x.template columns<kWhole>(0, k);
#pragma unroll
      for (int c = 0; c < kColumnPack; ++c) {
        largest = greater(largest, bits_as<decltype(largest)>(std::abs(values.at[c] - first.at[c])));
      }
    });
    largest = join_lanes<Larger>(largest);
    if (lane() == 0) raise_to(space.state(side).largest_deviation, largest);
  });
}

// Of a row's columns from k on. The hash of a row is the sum of these. Adding zero turns −0 into 0.
FK_DEVICE Count hash_of(const Columns<float>& values, Index k) {
  Count hash = 0;
#pragma unroll
  for (int c = 0; c < kColumnPack; c += 2) {
    hash += scrambled((key_of(values.at[c] + 0.0f) << 32 | key_of(values.at[c + 1] + 0.0f)) + (k + c) * kGoldenRatio);
  }
  return hash;
}

// Writes a pack of the operand's row i, and of that row's repeats. Returns it as the Gram product will see it.
FK_DEVICE Columns<float> store_operand(const Workspace<float>& space, int side, int i, Index k,
                                       Columns<float> centred) {
  const Side<float>& own = space.side[side];
  Columns<Float16> high, low;
#pragma unroll
  for (int c = 0; c < kColumnPack; ++c) {
    const Pieces pieces(centred.at[c] * kOperandScale);
    high.at[c] = pieces.high, low.at[c] = pieces.low;
    if (own.row_pieces == 1) centred.at[c] = widened(pieces.high) * (1 / kOperandScale);
  }
#pragma unroll 1
  for (int copy = i; copy < space.cover.repeated(); copy += space.cover.padded()) {
    Float16* to = own.operand + (Index{space.problem()} * space.cover.repeated() + copy) * own.operand_stride() + k;
    high.store(to);
    if (own.row_pieces == 2) low.store(to + own.width), high.store(to + 2 * own.width), high.store(to + 3 * own.width);
  }
  return centred;
}

// A team for each row. Its norm is that of the rounded row, so that distances are exactly those of the operand.
template <class T>
FK_KERNEL pack_rows(FK_ARGUMENT Workspace<T> space) {
  const int side = static_cast<int>(blockIdx.y);
  const Side<T>& own = space.side[side];
  SideState<T>& state = space.state(side);
  const RowTeam team(space.call.width[side]);
  const bool is_padding = team.row >= space.n();
  if (team.row >= space.cover.padded() || (is_padding && !own.library)) return;
  const bool shifts = kind_of(space.call.options.kernel).shifts;
  const T prescale = shifts || own.library ? static_cast<T>(prescale_for(number_of<T>(state.largest_deviation))) : T{1};
  T norm = 0;
  Count hash = 0;
  space.with_input(side, [&](auto x) {
    team.each_pack(own.width, has_whole_packs(x.data, x.width), [&](Index k, auto whole) {
      const Columns<T> centre = Columns<T>::from(x.centre + k);
      const Columns<T> values =
          is_padding || k >= x.width ? centre : x.template columns<decltype(whole)::value>(team.row, k);
      Columns<T> centred;
#pragma unroll
      for (int c = 0; c < kColumnPack; ++c) centred.at[c] = (values.at[c] - centre.at[c]) * prescale;
      if constexpr (std::is_same_v<T, float>) {
        if (own.library) hash += hash_of(values, k), centred = store_operand(space, side, team.row, k, centred);
      }
      T squares = 0;
#pragma unroll
      for (const T value : centred.at) squares += value * value;
      norm += squares;
    });
  });
  norm = team.template join<Add>(norm), hash = team.template join<Add>(hash);
  if (team.rank != 0) return;
  const Index row = space.first_padded_row() + team.row;
  own.norms[row] = norm;
  if (team.row == 0) state.prescale = prescale;
  if (!own.library) return;
  own.hashes[0][row] = static_cast<std::uint32_t>(hash), own.hashes[1][row] = static_cast<std::uint32_t>(hash >> 32);
  raise_to(state.largest_norm, key_of(norm));
}

template <class T>
void prepare_sides(const Runtime& runtime, const Workspace<T>& space) {
  Index row_blocks = 0, column_blocks = 0;
  for (const Side<T>& side : space.side) {
    row_blocks = greater(row_blocks, RowTeam::blocks(space.cover.padded(), side.width));
    column_blocks = greater(column_blocks, blocks_of(side.width, kThreads));
  }
  launch(runtime, find_extents<T>, {greater(row_blocks, column_blocks), space.sides, space.problems}, space);
  launch(runtime, pack_rows<T>, {row_blocks, space.sides, space.problems}, space);
}

}  // namespace fk::FK_PATH
