// Runs Jobs on a CUDA device. Nothing here waits for the GPU.
#pragma once

#include "core/problem.hpp"

namespace ropekit::cuda {

void rotate_plain(const core::Job& job);
void rotate_fused(const core::Job& job);
void shift(core::Job& job, void* workspace);  // a null workspace is allocated
void write_tables(const core::Job& job, const core::TableOutput& output);
void norm_backward(const core::Job& job, const core::NormBackward& backward);

// The lowest virtual architecture, such as 90, of the code that the current device runs.
int loaded_architecture();

}  // namespace ropekit::cuda
