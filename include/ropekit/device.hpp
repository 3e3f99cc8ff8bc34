// ropekit's arithmetic for your own kernels: angles, rotation, norm and quantisation, on values in
// registers or in any memory. The library's kernels are built from these same functions, so yours
// get the same bits.
//
// It is header-only C++17 for nvcc, NVRTC and host compilers. docs/device.md has examples.
#pragma once

#include "ropekit/device/angles.hpp"
#include "ropekit/device/fragment.hpp"
#include "ropekit/device/norm.hpp"
#include "ropekit/device/numbers.hpp"
#include "ropekit/device/quantize.hpp"
#include "ropekit/device/rotate.hpp"
