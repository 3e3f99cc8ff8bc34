// Runs Jobs on a CUDA device. Nothing here waits for the GPU.
#pragma once

#include "core/angles.hpp"
#include "cuda/plan.hpp"

namespace ropekit::gpu {

// Tests give `traits`, so that a small call gets the plan of a large one.
void rotate(const core::Job& job, const DeviceTraits* traits = nullptr);
void shift(core::Job& job, void* workspace);  // a null workspace is allocated
void write_tables(const core::Job& job, const core::TableOutput& output);
void norm_backward(const core::Job& job, const core::NormBackward& backward);

// The lowest virtual architecture, such as 90, of the code that the current device runs.
int loaded_architecture();

}  // namespace ropekit::gpu
