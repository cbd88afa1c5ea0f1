// A test's draws from its null. Each entry's random bits are a hash of its place, so every device draws the same.
#pragma once

#include "common/samples.h"
#include "common/stages.h"

namespace fk::FK_PATH {

// A task is some neighbouring resamples. A subset is drawn by selection sampling (Knuth, volume 2, algorithm 3.4.2 S):
// each row in turn is taken with the chance of the places still to fill, over the rows still to come.
struct DrawResamples {
  static constexpr Index kTogether = 32;

  template <class Group>
  static FK_DEVICE void run(Group group, const Resamples& call, Index, Index task) {
    constexpr BFloat16 zero{0}, one{0x3f80}, minus_one{0xbf80};
    group.each(lesser(kTogether, call.count - task * kTogether), [&](Index offset) {
      const Index number = task * kTogether + offset;
      const std::uint64_t start = scrambled(call.seed + (call.first + number) * kGoldenRatio);
      BFloat16* to = static_cast<BFloat16*>(call.out) + number;
      std::uint64_t wanted = call.chosen;
      FK_UNROLL(4)
      for (Index i = 0; i < call.n; ++i, to += call.count) {
        const std::uint64_t uniform = scrambled(start + i * kGoldenRatio) >> 32;
        const bool is_taken = call.chosen < 0 ? uniform >> 31 : uniform * (call.n - i) >> 32 < wanted;
        wanted -= is_taken;
        to->bits = is_taken * one.bits + !is_taken * (call.chosen < 0 ? minus_one : zero).bits;
      }
    });
  }
};

}  // namespace fk::FK_PATH
