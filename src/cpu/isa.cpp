#include "cpu/isa.hpp"

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "core/error.hpp"

namespace ropekit::cpu {
namespace {

Isa best_supported() {
#if defined(__x86_64__)
  // Every CPU with AVX2 has F16C.
  if (!__builtin_cpu_supports("avx2")) return Isa::baseline;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? Isa::avx512 : Isa::avx2;
#else
  return Isa::baseline;
#endif
}

Isa cap_from_environment() {
  const char* cap = std::getenv("ROPEKIT_CPU_ISA");
  if (cap == nullptr || *cap == '\0') return Isa::avx512;
  for (const Isa isa : {Isa::baseline, Isa::avx2, Isa::avx512}) {
    if (std::string_view(cap) == isa_name(isa)) return isa;
  }
  core::fail(ROPEKIT_INVALID_VALUE, "ROPEKIT_CPU_ISA must be baseline, avx2 or avx512, but is \"",
             cap, '"');
}

}  // namespace

Isa current_isa() {
  static const Isa isa = std::min(best_supported(), cap_from_environment());
  return isa;
}

const char* isa_name(Isa isa) {
  return isa == Isa::avx512 ? "avx512" : isa == Isa::avx2 ? "avx2" : "baseline";
}

const char* compiled_isas() {
#if defined(__x86_64__)
  return "baseline avx2 avx512";
#else
  return "baseline";
#endif
}

}  // namespace ropekit::cpu
