// The C functions that run the engine: validate a Job, then hand it to its device's back end.
#include <algorithm>

#include "api/boundary.hpp"
#include "core/validate.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "cuda/projection/project.hpp"
#include "frequencies/rope.hpp"

namespace ropekit::api {
namespace {

// Keeps alive frequencies that were computed for one call.
class RopeAngles : public core::AngleSource {
 public:
  RopeAngles(const ropekit_rope* rope, int64_t seq_len) {
    geometry = &pointee(rope, "rope").geometry;
    frequencies = &rope->frequencies_for_call(seq_len, scratch_);
    max_length = rope->max_length_for_call(seq_len);
  }
  RopeAngles(const RopeAngles&) = delete;
  RopeAngles& operator=(const RopeAngles&) = delete;

 private:
  std::optional<core::Frequencies> scratch_;
};

// A call and the structs that it points to, in this release's layout.
class Call : public ropekit_call {
 public:
  explicit Call(const ropekit_call* pointer) : ropekit_call(read_struct(pointer, "call")) {
    if (norm != nullptr) norm = &(norm_ = read_struct(norm, "norm"));
    if (store != nullptr) store = &(store_ = read_struct(store, "store"));
  }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  [[nodiscard]] bool runs() const { return (flags & ROPEKIT_VALIDATE_ONLY) == 0; }

 private:
  ropekit_norm norm_;
  ropekit_store store_;
};

bool on_cpu(const core::Job& job) { return job.device.type == ROPEKIT_CPU; }

void rotate(const core::AngleSource& angles, const Call& call) {
  core::Job job;
  core::validate_rotation(angles, call, job);
  if (!call.runs()) return;
  on_cpu(job) ? cpu::rotate(job) : gpu::rotate(job);
}

void norm_backward(const core::AngleSource& angles, const Call& call,
                   const ropekit_gradients& gradients) {
  core::Job job;
  const core::NormBackward backward = core::validate_norm_backward(angles, call, gradients, job);
  if (!call.runs()) return;
  on_cpu(job) ? cpu::norm_backward(job, backward) : gpu::norm_backward(job, backward);
}

}  // namespace
}  // namespace ropekit::api

using namespace ropekit;
using namespace ropekit::api;

ropekit_status ropekit_apply(const ropekit_tables* tables, const ropekit_call* call) {
  return guarded([&] {
    const ropekit_tables known = read_struct(tables, "tables");
    rotate({.tables = &known}, Call(call));
  });
}

ropekit_status ropekit_rope_apply(const ropekit_rope* rope, const ropekit_call* call) {
  return guarded([&] {
    const Call known(call);
    rotate(RopeAngles(rope, known.seq_len), known);
  });
}

ropekit_status ropekit_rope_project(const ropekit_rope* rope, const ropekit_projection* projection,
                                    const ropekit_call* call) {
  const char* reason = nullptr;
  const ropekit_status status = guarded([&] {
    const Call known(call);
    core::Job job;
    const core::Projection product = core::validate_projection(
        RopeAngles(rope, known.seq_len), read_struct(projection, "projection"), known, job);
    reason = gpu::project(job, product, known.runs());
  });
  // This is the usual answer in a decode step, so it must not cost an exception.
  return reason != nullptr ? report(ROPEKIT_NOT_FUSED, reason) : status;
}

ropekit_status ropekit_rope_device_frequencies(const ropekit_rope* rope, int64_t seq_len,
                                               ropekit_device_frequencies* frequencies) {
  return guarded([&] {
    const RopeAngles source(rope, seq_len);
    ropekit_device_frequencies& result = pointee(frequencies, "frequencies");
    result = {.amplitude = source.frequencies->amplitude,
              .max_length = source.max_length,
              .pairs = static_cast<int>(source.geometry->window.rotary_dim / 2),
              .axis_count = source.geometry->axis_count};
    std::ranges::copy(source.frequencies->turns, result.turns);
    std::ranges::copy(source.geometry->axis_of_pair, result.axis);
  });
}

ropekit_status ropekit_rope_shift(const ropekit_rope* rope, const ropekit_shift* shift) {
  return guarded([&] {
    const ropekit_shift known = read_struct(shift, "shift");
    core::Job job;
    core::validate_shift(RopeAngles(rope, known.seq_len), known, job);
    on_cpu(job) ? cpu::shift(job) : gpu::shift(job, known.workspace);
  });
}

ropekit_status ropekit_rope_shift_workspace(const ropekit_shift* shift, size_t* bytes) {
  return guarded(
      [&] { pointee(bytes, "bytes") = core::shift_workspace_bytes(read_struct(shift, "shift")); });
}

ropekit_status ropekit_rope_tables(const ropekit_rope* rope, const ropekit_tensor* positions,
                                   int64_t seq_len, const ropekit_tensor* cos,
                                   const ropekit_tensor* sin, void* stream) {
  return guarded([&] {
    core::Job job;
    job.stream = stream;
    const core::TableOutput output =
        core::validate_table_output(RopeAngles(rope, seq_len), pointee(positions, "positions"),
                                    pointee(cos, "cos"), pointee(sin, "sin"), job);
    on_cpu(job) ? cpu::write_tables(job, output) : gpu::write_tables(job, output);
  });
}

ropekit_status ropekit_norm_backward(const ropekit_rope* rope, const ropekit_tables* tables,
                                     const ropekit_call* call, const ropekit_gradients* gradients) {
  return guarded([&] {
    core::require((rope == nullptr) != (tables == nullptr),
                  "either a rope or tables must be given, but got ",
                  rope == nullptr ? "neither" : "both");
    const Call known(call);
    const ropekit_gradients wanted = read_struct(gradients, "gradients");
    if (rope != nullptr) return norm_backward(RopeAngles(rope, known.seq_len), known, wanted);
    const ropekit_tables known_tables = read_struct(tables, "tables");
    norm_backward({.tables = &known_tables}, known, wanted);
  });
}

ropekit_status ropekit_norm_backward_workspace(const ropekit_call* call, size_t* bytes) {
  return guarded(
      [&] { pointee(bytes, "bytes") = core::norm_backward_workspace_bytes(Call(call)); });
}
