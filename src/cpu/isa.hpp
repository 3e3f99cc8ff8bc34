// Which instruction set the CPU kernels use.
#pragma once

namespace ropekit::cpu {

enum class Isa { baseline, avx2, avx512 };

// The best one that was compiled and that this CPU has, but none above ROPEKIT_CPU_ISA.
Isa current_isa();
const char* isa_name(Isa isa);
const char* compiled_isas();

}  // namespace ropekit::cpu
