// The CPU module, which chooses among the builds of entry.cpp at run time.
#include <string>

#include "common/bindings.h"
#include "cpu/permutations.h"

FK_DECLARE_ENTRIES(baseline)
#ifdef FK_X86_PATHS
FK_DECLARE_ENTRIES(avx2)
FK_DECLARE_ENTRIES(avx512)
FK_DECLARE_ENTRIES(avx512bf16)
#endif
#ifdef FK_AMX_PATH
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
FK_DECLARE_ENTRIES(amx)
#endif

namespace {

struct Path {
  std::string name;
  const fk::Entries* entries;
};

#ifdef FK_AMX_PATH
// Whether the processor has AMX for bfloat16, and Linux lets this process use its registers.
bool has_matrix_unit() {
  constexpr unsigned kTilesAndBFloat16 = 1u << 24 | 1u << 22;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, features;
  return __get_cpuid_count(7, 0, &a, &b, &c, &features) && (features & kTilesAndBFloat16) == kTilesAndBFloat16 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

// Those that this processor can run. The first is the default.
std::vector<Path> find_paths() {
  std::vector<Path> paths;
#ifdef FK_X86_PATHS
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // all of these have F16C
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")) {
    paths.push_back({"avx512", &fk::avx512::entries});
    if (__builtin_cpu_supports("avx512bf16")) {
      // On Intel's cores the bfloat16 dot product is slower than the float one (libxsmm/tpp-mlir, pull request 1025).
      const auto place = __builtin_cpu_is("amd") ? paths.begin() : paths.end();
      paths.insert(place, {"avx512bf16", &fk::avx512bf16::entries});
    }
#ifdef FK_AMX_PATH
    if (has_matrix_unit()) paths.insert(paths.begin(), {"amx", &fk::amx::entries});
#endif
  }
  if (avx2) paths.push_back({"avx2", &fk::avx2::entries});
#endif
  paths.push_back({"baseline", &fk::baseline::entries});
  return paths;
}

}  // namespace

PYBIND11_MODULE(_fastkernels_cpu, module) {
  using namespace fk;
  static const std::vector<Path> paths = find_paths();
  py::list names;
  for (const Path& path : paths) names.append(path.name);
  module.attr("PATHS") = py::tuple(names);
#ifdef _OPENMP
  module.attr("THREADED") = true;
#else
  module.attr("THREADED") = false;
#endif
  define_operations(module).def(py::init([](py::object host, Index tile_budget, int threads, const std::string& path) {
                                  const auto found = std::find_if(paths.begin(), paths.end(),
                                                                  [&](const Path& own) { return own.name == path; });
                                  if (found == paths.end())
                                    throw std::invalid_argument("this processor has no path " + path);
                                  Machine machine{found->entries, {}, host};
                                  machine.runtime.tile_budget = tile_budget, machine.runtime.threads = threads;
                                  return machine;
                                }),
                                py::kw_only(), "host"_a, "tile_budget"_a, "threads"_a, "path"_a);
  module.def(
      "permutations",
      [](Address k, Address l, Address orders, Address sums, Index n, Index count, int threads) {
        const py::gil_scoped_release released;
        sum_permutations({at<float>(k), at<float>(l), at<std::int16_t>(orders), at<double>(sums), n, count}, threads);
      },
      py::kw_only(), "k"_a, "l"_a, "orders"_a, "sums"_a, "n"_a, "count"_a, "threads"_a);
}
