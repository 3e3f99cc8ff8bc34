// A Job under construction, and the steps of validation that the calls share.
#pragma once

#include "core/layout.hpp"
#include "core/overlap.hpp"
#include "core/validate.hpp"

namespace ropekit::core {

struct JobBuilder {
  JobBuilder(Job& target, const Layout& of_tokens, const ropekit_tensor& data, void* stream,
             ropekit_parallel_for pool)
      : job(target), problem(target.problem), accesses(data.device), layout(of_tokens) {
    job.device = data.device;
    job.stream = stream;
    job.parallel_for = pool;
    problem.dtype = data.dtype;
    problem.tokens = layout.tokens();
  }

  void set(Features features, bool condition = true) {
    problem.features |= condition ? features : 0;
  }

  Job& job;
  Problem& problem;
  Accesses accesses;
  Layout layout;
  bool has_k = false;
};

// validate_positions.cpp. `axis_count` is 0 for positions with no dimension for the axes.
void add_positions(JobBuilder& builder, const ropekit_call& call, int axis_count,
                   const TypeSet& types);
// Raises a bad position now if none comes from a tensor, since a GPU could only record it.
void check_implied_positions(const JobBuilder& builder);

// validate_angles.cpp
ropekit_window window_of(JobBuilder& builder, const AngleSource& source);
void add_window(JobBuilder& builder, const ropekit_window& window, bool adjoint);
void add_tables(JobBuilder& builder, const ropekit_tables& tables, const ropekit_window& window,
                bool adjoint);
void add_frequencies(JobBuilder& builder, const AngleSource& source, bool adjoint);

// validate_norm.cpp
void add_norm(JobBuilder& builder, const ropekit_norm& norm);
// A weight, a bias or the gradient of one, with `size` values for a head.
SharedValues parameter_view(const ropekit_tensor& tensor, int64_t size);

// validate_outputs.cpp
struct NamedTensor {
  const ropekit_tensor& tensor;
  const char* name;
};
// `out` may be `in` itself.
void add_operand(JobBuilder& builder, OperandIndex index, NamedTensor in, NamedTensor out);
void add_result_scales(JobBuilder& builder, const ropekit_call& call);
void add_store(JobBuilder& builder, const ropekit_store& store);
// The same without the store's v, for operands that are known already.
void add_caches(JobBuilder& builder, const ropekit_store& store);
void add_slots(JobBuilder& builder, const ropekit_tensor& slots, const ropekit_tensor& cache);
View paged_view(const ropekit_tensor& cache, const char* name);
void add_workspace(JobBuilder& builder, ropekit_tensor& view, void* data, size_t bytes,
                   size_t needed);

// validate.cpp: all that a forward call and a backward one share, once their operands are known.
Layout layout_of(const ropekit_call& call, const Geometry* geometry);
void add_rotation(JobBuilder& builder, const AngleSource& source, const ropekit_call& call,
                  bool adjoint);

}  // namespace ropekit::core
