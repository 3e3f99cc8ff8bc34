// What the backward pass of a norm needs beside its Job. That Job is the adjoint rotation, from the
// results' gradients to the inputs'.
#pragma once

#include "core/problem.hpp"

namespace ropekit::core {

// Each row gathers the gradients of the norm's parameters from a fixed share of the tokens. It has
// a column for every channel of q and then of k; with kBias, as many again follow for the biases.
struct GradWorkspace {
  void* data;
  int64_t columns;
  int64_t first_column[2];  // of q and k
  int64_t bias_columns;     // from a weight's column to its bias's
  uint32_t rows;
};

// The gradient of a weight or a bias, which is a sum over the workspace.
struct ParameterGrad {
  SharedValues grad;
  int64_t count;  // of elements; 0 if it is not wanted
  int64_t first_column;
  uint32_t size;          // elements for one head
  uint32_t head_size;     // columns for one head
  uint32_t summed_heads;  // that share each element; may be 0
  Divider by_summed_heads;

  // Where `element` has its term of the first of those heads.
  [[nodiscard]] ROPEKIT_INLINE int64_t column_of(int64_t element) const {
    return first_column + element / size * head_size + element % size;
  }
  template <class Real>
  ROPEKIT_INLINE void write(int64_t element, Real sum) const {
    write_real(grad.data + element / size * grad.head + element % size * grad.channel, grad.dtype,
               sum);
  }
};

inline constexpr uint32_t kParameterCount = 4;  // the weights of q and k, then their biases

struct NormBackward {
  View inputs[2];  // the forward call's q and k
  GradWorkspace workspace;
  ParameterGrad parameters[kParameterCount];
};

}  // namespace ropekit::core
