// Intel's matrix unit, AMX: eight registers that each hold a Block, and the product of two Blocks.
//
// The path `amx` defines FK_MATRIX_UNIT. Tests define FK_SOFTWARE_MATRIX_UNIT as well, which spells out the
// instructions as Intel's manual defines them, so that any processor runs the code around them.
#pragma once

#include <cstdlib>

#include "cpu/halves.h"

namespace fk::FK_PATH {

#ifdef FK_MATRIX_UNIT
template <class T>
constexpr bool kHasMatrixUnit = std::is_same_v<T, float>;
#else
template <class T>
constexpr bool kHasMatrixUnit = false;
#endif

constexpr int kBlockLines = 16, kBlockDepth = 32;

// 16×16 words. In a sum a word is a float, and in an operand it is a pair of bfloat16 numbers.
struct alignas(64) Block {
  float words[kBlockLines][kBlockLines];
};

#if defined(FK_MATRIX_UNIT) && !defined(FK_SOFTWARE_MATRIX_UNIT)

// These are written in assembly, since GCC's intrinsics don't tell the compiler which memory they touch.
struct MatrixUnit {
  static void configure() {
    struct alignas(64) Configuration {
      std::uint8_t palette = 1, start_row = 0, reserved[14] = {};
      std::uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr Configuration kEightBlocks;
    asm volatile("ldtilecfg %0" ::"m"(kEightBlocks));
  }
  static void release() { asm volatile("tilerelease"); }

  template <int kRegister>
  static FK_INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" ::"i"(kRegister));
  }
  template <int kRegister>
  static FK_INLINE void load(const float* from, Index stride) {
    asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kRegister) : "memory");
  }
  template <int kRegister>
  static FK_INLINE void store(float* to, Index stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(to), "r"(stride), "i"(kRegister) : "memory");
  }
  template <int kSum, int kLeft, int kRight>
  static FK_INLINE void multiply_add() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSum), "i"(kLeft), "i"(kRight));
  }
};

#else

struct MatrixUnit {
  static void configure() { state().configured = true; }
  static void release() { state().configured = false; }

  template <int kRegister>
  static void zero() {
    registers()[kRegister] = {};
  }
  template <int kRegister>
  static void load(const float* from, Index stride) {
    for (auto& row : registers()[kRegister].words) __builtin_memcpy(row, from, sizeof row), from += stride;
  }
  template <int kRegister>
  static void store(float* to, Index stride) {
    for (auto& row : registers()[kRegister].words) __builtin_memcpy(to, row, sizeof row), to += stride;
  }
  template <int kSum, int kLeft, int kRight>
  static void multiply_add() {
    add_product(registers()[kSum], registers()[kLeft], registers()[kRight]);
  }

 private:
  struct State {
    Block registers[8];
    bool configured;
  };

  static State& state() {
    static thread_local State own;
    return own;
  }

  static Block* registers() {
    if (!state().configured) std::abort();  // as the processor does, with an illegal instruction
    return state().registers;
  }

  // The pairs' first numbers and their second ones are summed apart, and only then added to `sum`.
  static void add_product(Block& sum, const Block& left, const Block& right) {
    const auto first = [](Floats pairs) { return Floats(UnsignedWords(pairs) << 16); };
    const auto second = [](Floats pairs) { return Floats(UnsignedWords(pairs) & 0xffff0000); };
    for (int row = 0; row < kBlockLines; ++row) {
      for (int column = 0; column < kBlockLines; column += kLanes<float>) {
        Floats firsts{}, seconds{};
        for (int k = 0; k < kBlockLines; ++k) {
          const Floats a = Floats(filled<Words>(bits_as<std::int32_t>(left.words[row][k])));
          const Floats b = FK_PATH::load(&right.words[k][column]);
          firsts += first(a) * first(b), seconds += second(a) * second(b);
        }
        float* to = &sum.words[row][column];
        FK_PATH::store(to, FK_PATH::load(to) + (firsts + seconds));
      }
    }
  }
};

#endif

// Torch's products set the registers' shapes to their own, so each thread sets ours in each call.
struct MatrixUnitInUse {
  MatrixUnitInUse() { renew(); }
  ~MatrixUnitInUse() {
    if constexpr (kHasMatrixUnit<float>) MatrixUnit::release();
  }

  static void renew() {
    if constexpr (kHasMatrixUnit<float>) MatrixUnit::configure();
  }
};

}  // namespace fk::FK_PATH
