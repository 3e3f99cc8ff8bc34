// A Job under construction, and the steps of validation that the calls share.
#pragma once

#include "core/describe.hpp"
#include "core/layout.hpp"
#include "core/overlap.hpp"

namespace ropekit::core {

struct Draft {
  Job& job;
  Accesses& accesses;
  Layout layout;
};

// describe_positions.cpp. `axis_count` is 0 for positions with no dimension for the axes.
void add_positions(Draft& draft, const ropekit_call& call, int axis_count, const TypeSet& types);

// describe_angles.cpp
ropekit_window window_of(Draft& draft, const Angles& angles);
void add_window(Problem& problem, const ropekit_window& window, bool adjoint);
void add_tables(Draft& draft, const ropekit_tables& tables, const ropekit_window& window);
void add_frequencies(Draft& draft, const Angles& angles);

// describe_stages.cpp
void add_norm(Draft& draft, const ropekit_norm& norm, bool has_k);
void add_store(Draft& draft, const ropekit_store& store);
void add_slots(Draft& draft, const ropekit_tensor& slots, const ropekit_tensor& cache);
Heads paged_heads(const ropekit_tensor& cache, const char* name);

}  // namespace ropekit::core
