#include "core/tensors.hpp"

#include <algorithm>
#include <functional>

#include "core/error.hpp"

namespace ropekit::core {
namespace {

struct DeviceName {
  ropekit_device device;
};

std::ostream& operator<<(std::ostream& out, DeviceName name) {
  if (name.device.type == ROPEKIT_CPU) return out << "cpu";
  return out << "cuda:" << name.device.index;
}

// It also bounds the strides of a tensor with no elements, so that no index arithmetic overflows.
ByteRange byte_range(const ropekit_tensor& tensor, const char* name, int64_t bytes) {
  constexpr int64_t kMaxSpan = int64_t{1} << 56;
  int64_t below = 0;
  int64_t above = 1;
  bool is_empty = false;
  for (int dim = 0; dim < tensor.ndim; ++dim) {
    const int64_t size = tensor.shape[dim];
    if (size <= 1) {
      require(size >= 0, name, " must have no negative size, but has shape ", shape_of(tensor));
      is_empty |= size == 0;
      continue;
    }
    int64_t span = 0;
    const bool overflows = __builtin_mul_overflow(size - 1, tensor.strides[dim], &span);
    require(!overflows && span > -kMaxSpan && span < kMaxSpan, name,
            " must fit in memory, but has shape ", shape_of(tensor), " and strides ",
            strides_of(tensor));
    (span < 0 ? below : above) += std::abs(span);
  }
  if (is_empty) return {};
  const auto address = reinterpret_cast<uintptr_t>(tensor.data);
  return {address - below * bytes, address + above * bytes};
}

}  // namespace

ByteRange check_tensor(const ropekit_tensor& tensor, const char* name, const TypeSet& types,
                       ropekit_device device) {
  require(given(tensor), name, " must be given");
  const TypeFacts facts = facts_of(tensor.dtype);
  require_type(facts.bytes != 0 && (types.mask >> tensor.dtype & 1) != 0, name, " must be ",
               types.names, ", but got ", facts.name);
  require(tensor.ndim >= 0 && tensor.ndim <= ROPEKIT_MAX_DIMS, name, " must have 0 to ",
          ROPEKIT_MAX_DIMS, " dimensions and a stride for each, but its ndim is ", tensor.ndim);
  const ropekit_device own = tensor.device;
  require(own.type == ROPEKIT_CPU || (own.type == ROPEKIT_CUDA && own.index >= 0), name,
          " must be on the CPU or a CUDA device, but has device type ", own.type, " and index ",
          own.index);
  require(own.type == device.type && (own.type == ROPEKIT_CPU || own.index == device.index), name,
          " must be on the same device as the other tensors, ", DeviceName{device}, ", but is on ",
          DeviceName{own});

  const ByteRange range = byte_range(tensor, name, facts.bytes);
  if (range.empty()) return range;

  require(tensor.data != nullptr, name, " must not be null, since it has shape ", shape_of(tensor));
  const bool complex = tensor.dtype == ROPEKIT_COMPLEX32 || tensor.dtype == ROPEKIT_COMPLEX64;
  const int64_t alignment = complex ? facts.bytes / 2 : facts.bytes;
  require((reinterpret_cast<uintptr_t>(tensor.data) & (alignment - 1)) == 0, name,
          " must be aligned to ", alignment, " bytes, but is at ", tensor.data);
  return range;
}

bool same_shape(const ropekit_tensor& a, const ropekit_tensor& b) {
  // With a predicate, it is a short loop and not a call of memcmp.
  return std::equal(a.shape, a.shape + a.ndim, b.shape, b.shape + b.ndim, std::equal_to{});
}

void require_alike(const ropekit_tensor& tensor, const char* name, const ropekit_tensor& model,
                   const char* model_name) {
  require_type(tensor.dtype == model.dtype, name, " must have the type of ", model_name, ", ",
               dtype_name(model.dtype), ", but got ", dtype_name(tensor.dtype));
  require(same_shape(tensor, model), name, " must have the shape of ", model_name, ", ",
          shape_of(model), ", but got ", shape_of(tensor));
}

std::ostream& operator<<(std::ostream& out, Sizes sizes) {
  out << '[';
  for (int32_t i = 0; i < sizes.count; ++i) out << (i > 0 ? ", " : "") << sizes.values[i];
  return out << ']';
}

}  // namespace ropekit::core
