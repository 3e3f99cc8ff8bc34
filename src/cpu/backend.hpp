// Runs Jobs on the CPU. Each function raises any fault before its first write.
#pragma once

#include "core/angles.hpp"
#include "core/norm_backward.hpp"

namespace ropekit::cpu {

void rotate(const core::Job& job);
void shift(core::Job& job);
void write_tables(const core::Job& job, const core::TableOutput& output);
void norm_backward(const core::Job& job, const core::NormBackward& backward);

}  // namespace ropekit::cpu
