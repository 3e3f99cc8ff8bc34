// A graph's GPU kernel. The launch plan and each thread's work are plain C++, which a test can run
// on the host. Only the last few lines need nvcc.
#pragma once

#include "ropekit/elementwise/abi.h"
#include "ropekit/elementwise/program.hpp"

namespace ropekit::elementwise::detail {

// A packet is `lanes` neighbours in a row, which one instruction loads or stores. Two 16-byte loads
// per thread keep about 48 KiB in flight per SM, enough to cover the latency of memory.
inline constexpr int kPacketBytes = 16;
inline constexpr int kThreadsPerBlock = 128;
template <int lanes>
inline constexpr int kPacketsPerThread = lanes == 1 ? 4 : 2;

template <size_t bytes>
struct __attribute__((may_alias, aligned(bytes))) Words {
  uint32_t word[bytes / 4];
};

// An operand's packet as it moves. A struct of 16-bit values would be moved piece by piece.
template <class Operand, int lanes>
struct Packed {
  using Element = typename Operand::Type;
  using Type = std::conditional_t<lanes == 1, Element, Words<sizeof(Element) * lanes>>;
};

template <class Operand, int lanes>
struct Unpacked {
  struct Type {
    typename Operand::Type lane[lanes];
  };
};

// A GPU has no divide instruction. With reciprocal = UINT64_MAX / divisor, the high half of the
// product is the quotient or one less.
ROPEKIT_OPERATION int64_t divide(int64_t value, int64_t divisor, uint64_t reciprocal) {
  const auto low =
      static_cast<int64_t>(__uint128_t{static_cast<uint64_t>(value)} * reciprocal >> 64);
  return value - low * divisor >= divisor ? low + 1 : low;
}

template <class Program, class = typename Program::Outputs, class = typename Program::Inputs>
struct Kernel;

template <class Program, class... Outs, class... Ins>
struct Kernel<Program, List<Outs...>, List<Ins...>> {
  static constexpr int kOperands = Program::kOperands;
  static constexpr int64_t kSizes[] = {sizeof(typename Outs::Type)...,
                                       sizeof(typename Ins::Type)...};
  static constexpr int kWideLanes = [] {
    int64_t largest = 0;
    for (const int64_t size : kSizes) largest = size > largest ? size : largest;
    return static_cast<int>(kPacketBytes / largest);
  }();

  // The loop nest, with dimension 0 counted in packets.
  struct Parameters {
    int64_t packets;
    int64_t row_length;
    int32_t ndim;
    typename Program::ScalarValues scalars;
    char* data[kOperands];
    struct {
      int64_t packets;  // in one step along this dimension
      uint64_t reciprocal;
      int64_t byte_strides[kOperands];
    } dims[ROPEKIT_MAX_DIMS];
  };

  struct Plan {
    int lanes;  // kWideLanes or 1
    int64_t blocks;
    Parameters parameters;
  };

  static bool rows_are_aligned(const ropekit_detail_loops& loops) {
    for (int operand = 0; operand < kOperands; ++operand) {
      if (loops.byte_strides[0][operand] != kSizes[operand]) return false;
      auto bits = reinterpret_cast<uintptr_t>(loops.data[operand]);
      for (int dim = 1; dim < loops.ndim; ++dim) {
        bits |= static_cast<uintptr_t>(loops.byte_strides[dim][operand]);
      }
      if (bits % static_cast<uintptr_t>(kSizes[operand] * kWideLanes) != 0) return false;
    }
    return true;
  }

  static Plan plan(const ropekit_detail_loops& loops, const void* scalars) {
    const int lanes = rows_are_aligned(loops) ? kWideLanes : 1;
    Parameters p{1,          loops.shape[0],
                 loops.ndim, *static_cast<const typename Program::ScalarValues*>(scalars),
                 {},         {}};
    memcpy(p.data, loops.data, sizeof p.data);
    for (int dim = 0; dim < loops.ndim; ++dim) {
      const int step = dim == 0 ? lanes : 1;
      p.dims[dim].packets = p.packets;
      p.dims[dim].reciprocal = UINT64_MAX / static_cast<uint64_t>(p.packets);
      p.packets *= (loops.shape[dim] - 1) / step + 1;
      for (int operand = 0; operand < kOperands; ++operand) {
        p.dims[dim].byte_strides[operand] = loops.byte_strides[dim][operand] * step;
      }
    }
    const int per_block =
        kThreadsPerBlock * (lanes == 1 ? kPacketsPerThread<1> : kPacketsPerThread<kWideLanes>);
    return {lanes, (p.packets - 1) / per_block + 1, p};
  }

  template <int lanes>
  static ROPEKIT_OPERATION void run_thread(const Parameters& p, int64_t block, int thread) {
    constexpr int kCount = kPacketsPerThread<lanes>;
    Task<lanes> tasks[kCount];
    ROPEKIT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      tasks[i].locate(p, (block * kCount + i) * kThreadsPerBlock + thread);
    }
    // All loads come first, since the compiler can't move one above a store that may alias it.
    ROPEKIT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (tasks[i].remaining >= lanes) tasks[i].load();
    }
    ROPEKIT_UNROLL
    for (int i = 0; i < kCount; ++i) tasks[i].finish(p.scalars);
  }

 private:
  // The work on one packet.
  template <int lanes>
  struct Task {
    int64_t remaining;  // elements from here to the row's end
    char* data[kOperands];
    Values<Packed<Ins, lanes>...> inputs;

    ROPEKIT_OPERATION void locate(const Parameters& p, int64_t packet) {
      remaining = 0;
      if (packet >= p.packets) return;
      ROPEKIT_UNROLL
      for (int operand = 0; operand < kOperands; ++operand) data[operand] = p.data[operand];
      // Dense operands are one row, and need no division.
      ROPEKIT_NO_UNROLL
      for (int dim = p.ndim - 1; dim > 0; --dim) {
        const int64_t coordinate = divide(packet, p.dims[dim].packets, p.dims[dim].reciprocal);
        packet -= coordinate * p.dims[dim].packets;
        advance(p.dims[dim].byte_strides, coordinate);
      }
      advance(p.dims[0].byte_strides, packet);
      remaining = p.row_length - packet * lanes;
    }

    ROPEKIT_OPERATION void advance(const int64_t* byte_strides, int64_t steps) {
      ROPEKIT_UNROLL
      for (int operand = 0; operand < kOperands; ++operand) {
        data[operand] += steps * byte_strides[operand];
      }
    }

    template <class Operand>
    ROPEKIT_OPERATION auto& memory() {
      using Packet = typename Packed<Operand, lanes>::Type;
      return *reinterpret_cast<Packet*>(data[kPlace<Program::kOutputs, Operand>]);
    }

    ROPEKIT_OPERATION void load() { ((value_of<Packed<Ins, lanes>>(inputs) = memory<Ins>()), ...); }

    ROPEKIT_OPERATION void finish(const typename Program::ScalarValues& scalars) {
      if (remaining < lanes) {
        ROPEKIT_NO_UNROLL
        for (int i = 0; i < remaining && i < lanes - 1; ++i) Program::run_element(data, i, scalars);
        return;
      }
      [[maybe_unused]] const Values<Unpacked<Ins, lanes>...> in{
          {bit_cast<typename Unpacked<Ins, lanes>::Type>(value_of<Packed<Ins, lanes>>(inputs))}...};
      Values<Unpacked<Outs, lanes>...> out;
      ROPEKIT_UNROLL
      for (int i = 0; i < lanes; ++i) {
        typename Program::Registers registers;
        ((value_of<Ins>(registers) = value_of<Unpacked<Ins, lanes>>(in).lane[i]), ...);
        Program::evaluate(registers, scalars);
        ((value_of<Unpacked<Outs, lanes>>(out).lane[i] =
              value_of<typename Outs::Source>(registers)),
         ...);
      }
      ((memory<Outs>() =
            bit_cast<typename Packed<Outs, lanes>::Type>(value_of<Unpacked<Outs, lanes>>(out))),
       ...);
    }
  };
};

#ifdef __CUDACC__
template <class Graph, int lanes>
__global__ void __launch_bounds__(kThreadsPerBlock)
    elementwise_kernel(const __grid_constant__ typename Kernel<ProgramOf<Graph>>::Parameters p) {
  Kernel<ProgramOf<Graph>>::template run_thread<lanes>(p, blockIdx.x, threadIdx.x);
}

template <class Graph>
const char* launch(const ropekit_detail_loops* loops, const void* scalars, void* stream) {
  using Body = Kernel<ProgramOf<Graph>>;
  auto plan = Body::plan(*loops, scalars);
  if (plan.blocks > kLargest<int32_t>) return "the tensors are too large for one grid";
  const auto kernel =
      plan.lanes == 1 ? elementwise_kernel<Graph, 1> : elementwise_kernel<Graph, Body::kWideLanes>;
  void* arguments[] = {&plan.parameters};
  const cudaError_t error =
      cudaLaunchKernel(kernel, static_cast<unsigned>(plan.blocks), kThreadsPerBlock, arguments, 0,
                       static_cast<cudaStream_t>(stream));
  return error == cudaSuccess ? nullptr : cudaGetErrorString(cudaGetLastError());
}
#endif

}  // namespace ropekit::elementwise::detail
