// Runs a graph on a chosen back end: one instruction set, or the GPU's launch plan on the host.
#pragma once

#include "compat/elementwise/loops.hpp"
#include "elementwise/support.hpp"
#include "ropekit/elementwise.hpp"

namespace support {

enum class Backend { baseline, avx2, avx512, gpu_plan, gpu_plan_backwards };

inline std::vector<Backend> backends() {
  std::vector<Backend> found{Backend::baseline, Backend::gpu_plan, Backend::gpu_plan_backwards};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) found.push_back(Backend::avx2);
  if (__builtin_cpu_supports("avx512bw")) found.push_back(Backend::avx512);
#endif
  return found;
}

// `operands` lists the outputs first. Returns the lanes that the GPU's plan chooses.
template <class Graph, class... Scalars>
int run_on(Backend backend, const std::vector<ropekit_tensor>& operands, Scalars... scalars) {
  namespace detail = ropekit::elementwise::detail;
  using Kernel = detail::Kernel<detail::ProgramOf<Graph>>;
  const auto values = detail::ProgramOf<Graph>::scalars(scalars...);
  ropekit_detail_graph graph = detail::describe<Graph>(values);
  const ropekit_detail_loops loops = ropekit::compat::plan_loops(graph, operands.data()).value();
  const auto plan = Kernel::plan(loops, &values);
  if (backend < Backend::gpu_plan) {
    const std::array rows{graph.baseline, graph.avx2, graph.avx512};
    graph.baseline = graph.avx2 = graph.avx512 = rows.at(static_cast<size_t>(backend));
    ropekit::compat::run_on_cpu(graph, loops);
    return plan.lanes;
  }
  const int64_t threads = plan.blocks * detail::kThreadsPerBlock;
  for (int64_t i = 0; i < threads; ++i) {
    const int64_t index = backend == Backend::gpu_plan ? i : threads - 1 - i;
    const int64_t block = index / detail::kThreadsPerBlock;
    const auto thread = static_cast<int>(index % detail::kThreadsPerBlock);
    if (plan.lanes == 1) {
      Kernel::template run_thread<1>(plan.parameters, block, thread);
    } else {
      Kernel::template run_thread<Kernel::kWideLanes>(plan.parameters, block, thread);
    }
  }
  return plan.lanes;
}

}  // namespace support
