// Checks the operands of an element-wise graph, and reduces them to the fewest loops.
#pragma once

#include <optional>

#include "ropekit/elementwise/abi.h"

namespace ropekit::compat {

// Empty when there are no elements.
std::optional<ropekit_detail_loops> plan_loops(const ropekit_detail_graph& graph,
                                               const ropekit_tensor* operands);

// Runs the graph's row function over the loops, on as many threads as their size deserves.
void run_on_cpu(const ropekit_detail_graph& graph, const ropekit_detail_loops& loops);

}  // namespace ropekit::compat
