#include "core/overlap.hpp"

#include <cstdlib>
#include <span>

#include "core/error.hpp"

namespace ropekit::core {
namespace {

// The usual case of the test below, in one pass: the strides fall from first to last.
bool is_row_major(const ropekit_tensor& tensor) {
  int64_t spanned = 0;
  for (int dim = tensor.ndim - 1; dim >= 0; --dim) {
    if (tensor.shape[dim] <= 1) continue;
    if (tensor.strides[dim] <= spanned) return false;
    spanned += tensor.strides[dim] * (tensor.shape[dim] - 1);
  }
  return true;
}

// True if each dimension's stride steps over all that the dimensions with smaller strides span.
bool elements_are_distinct(const ropekit_tensor& tensor) {
  for (int dim = 0; dim < tensor.ndim; ++dim) {
    if (tensor.shape[dim] <= 1) continue;
    const int64_t stride = std::abs(tensor.strides[dim]);
    int64_t spanned = 0;
    for (int other = 0; other < tensor.ndim; ++other) {
      const int64_t step = std::abs(stride_of(tensor, other));
      if (other != dim && step <= stride) spanned += step * (tensor.shape[other] - 1);
    }
    if (stride <= spanned) return false;
  }
  return true;
}

// What a tensor covers of each period of memory. Dimensions that step whole periods add nothing.
uint64_t span_within(const ropekit_tensor& tensor, int skipped_dim, uint64_t period) {
  const uint64_t bytes = element_bytes(tensor.dtype);
  uint64_t span = bytes;
  for (int dim = 0; dim < tensor.ndim; ++dim) {
    const uint64_t step = std::abs(stride_of(tensor, dim)) * bytes;
    if (dim != skipped_dim && step % period != 0) span += step * (tensor.shape[dim] - 1);
  }
  return span;
}

}  // namespace

bool identical(const ropekit_tensor& a, const ropekit_tensor& b) {
  if (a.data != b.data || a.dtype != b.dtype || !same_shape(a, b)) return false;
  for (int dim = 0; dim < a.ndim; ++dim) {
    if (stride_of(a, dim) != stride_of(b, dim)) return false;
  }
  return true;
}

void Accesses::reads(const ropekit_tensor& tensor, const char* name, const TypeSet& types) {
  accesses_.at(count_) = {&tensor, name, check_tensor(tensor, name, types, device_), false, -1};
  ++count_;
}

void Accesses::writes(const ropekit_tensor& tensor, const char* name, const TypeSet& types) {
  reads(tensor, name, types);
  Access& access = accesses_[count_ - 1];
  access.written = true;
  require(
      access.range.empty() || is_row_major(tensor) || elements_are_distinct(tensor), name,
      " is written, so its elements must not overlap as an expanded view's do, but it has shape ",
      shape_of(tensor), " and strides ", strides_of(tensor));
}

bool Accesses::transforms(const ropekit_tensor& input, const char* input_name,
                          const ropekit_tensor& output, const char* output_name) {
  if (&input == &output) {
    writes(input, input_name, kDataTypes);
    return true;
  }
  reads(input, input_name, kDataTypes);
  writes(output, output_name, kStorageTypes);
  require(same_shape(output, input), output_name, " must have the shape of ", input_name, ", ",
          shape_of(input), ", but got ", shape_of(output));
  if (!identical(input, output)) return false;
  accesses_[count_ - 2].range = {};
  return true;
}

void Accesses::shorten_to_first_index(const ropekit_tensor& tensor, int dim) {
  for (Access& access : std::span(accesses_.data(), count_)) {
    if (access.tensor != &tensor || access.range.empty()) continue;
    const int64_t span =
        stride_of(tensor, dim) * (tensor.shape[dim] - 1) * element_bytes(tensor.dtype);
    (span < 0 ? access.range.first : access.range.last) -= span;
    access.shortened_dim = dim;
  }
}

// Slices of one packed buffer share a stride, and keep to their own part of each period of it.
bool Accesses::interleave(const Access& a, const Access& b) {
  const ropekit_tensor& tensor = *a.tensor;
  for (int dim = 0; dim < tensor.ndim; ++dim) {
    const uint64_t period = std::abs(stride_of(tensor, dim)) * element_bytes(tensor.dtype);
    if (period == 0) continue;
    const uint64_t gap = (b.range.first % period + period - a.range.first % period) % period;
    if (span_within(tensor, a.shortened_dim, period) <= gap &&
        gap + span_within(*b.tensor, b.shortened_dim, period) <= period) {
      return true;
    }
  }
  return false;
}

void Accesses::refuse_overlaps() const {
  for (size_t i = 0; i < count_; ++i) {
    for (size_t j = 0; j < i; ++j) {
      const ByteRange& one = accesses_[i].range;
      const ByteRange& other = accesses_[j].range;
      if (one.last <= other.first || other.last <= one.first) continue;
      const Access& a = accesses_[i].written ? accesses_[i] : accesses_[j];
      const Access& b = accesses_[i].written ? accesses_[j] : accesses_[i];
      if (!a.written) continue;
      require(interleave(a, b) || interleave(b, a), a.name, " is written, so it must not overlap ",
              b.name, ", but it may: ", a.name, " is at ", a.tensor->data, " with shape ",
              shape_of(*a.tensor), " and strides ", strides_of(*a.tensor), ", and ", b.name, " at ",
              b.tensor->data, " with shape ", shape_of(*b.tensor), " and strides ",
              strides_of(*b.tensor));
    }
  }
}

}  // namespace ropekit::core
