// Work along rows is written once for every device, as stages. A stage is a struct with
//
//     template <class Group> static void run(Group group, const Work& work, Index problem, Index task);
//
// A device's Runner queues it for a grid of problems and tasks: `runner.rows<Stage>(work, problems, tasks)` for many
// small tasks, and `runner.wholes<Stage>(...)` for a few large ones. On a GPU the Group is then a warp or a block, and
// on a CPU it is one thread. Beside what common/statistics.h asks of a Group, it has:
//
//     Packed<T>                     some neighbouring columns, with +, − and ×
//     each_pack<T>(width, body(k))  shares out a row's packs
//     load(from, count), store(to, pack, count)    of which only `count` columns exist. A load widens halves
//     load_padded(from), store_padded(to, pack)    in a workspace, whose packs are whole and aligned
//     total(pack)                   the sum over the group's packs
//     largest(value)                as `sum` is
//     publish()                     after which the group sees its own writes
#pragma once

#include "common/formats.h"

namespace fk::FK_PATH {

template <class Group, class T>
using Packed = typename Group::template Packed<T>;

// The widest of these layers, in whole packs of any device.
inline Index padded_width(const LayerList& layers) {
  Index widest = 0;
  for (Index at = 0; at < layers.count; ++at) widest = greater(widest, layers.of[at].width);
  return round_up(widest, 16);
}

// How many of the numbers from 0 to `count` pass the test.
template <class Group, class Test>
FK_DEVICE Index count_where(Group group, Index count, Test test) {
  int found = 0;
  group.each(count, [&](Index i) { found += test(i); });
  return group.sum(found);
}

// The last of them that does, or −1.
template <class Group, class Test>
FK_DEVICE Index last_where(Group group, Index count, Test test) {
  Index found = -1;
  group.each(count, [&](Index i) { found = test(i) ? i : found; });
  return group.largest(found);
}

// The number of this rank, from 0, among `count` that are not negative. Their bits order as they do.
template <class T, class Group, class Number>
FK_DEVICE T number_of_rank(Group group, Index count, Index rank, Number number) {
  using Bits = typename Real<T>::Bits;
  Bits found = 0;
  for (int bit = 8 * sizeof(T) - 2; bit >= 0; --bit) {
    const Bits tried = found | Bits{1} << bit;
    if (count_where(group, count, [&](Index i) { return bits_as<Bits>(T{number(i)}) < tried; }) <= rank) found = tried;
  }
  return bits_as<T>(found);
}

// The sum over a row of `term(its pack, the pack's first column)`.
template <class T, class Group, class Element, class Summand>
FK_DEVICE T sum_row(Group group, const Element* row, Index width, Summand term) {
  Packed<Group, T> sums{};
  group.template each_pack<T>(width, [&](Index k) { sums = sums + term(group.load(row + k, width - k), k); });
  return group.total(sums);
}

}  // namespace fk::FK_PATH
