#include "engine/case.hpp"

namespace ropekit::test {

std::vector<std::pair<const char*, ropekit_tensor*>> Arguments::tensors() {
  std::vector<std::pair<const char*, ropekit_tensor*>> all{
      {"q", &call.q},
      {"k", &call.k},
      {"q's out", &call.q_out},
      {"k's out", &call.k_out},
      {"positions", &call.positions},
      {"offsets", &call.offsets},
      {"cu_seqlens", &call.cu_seqlens},
      {"cos", &tables.cos},
      {"sin", &tables.sin},
      {"angles", &tables.angles},
      {"second_cos", &tables.second_cos},
      {"second_sin", &tables.second_sin},
      {"q_weight", &norm.q_weight},
      {"k_weight", &norm.k_weight},
      {"k_cache", &store.k_cache},
      {"slots", &store.slots},
      {"q_bias", &norm.q_bias},
      {"k_bias", &norm.k_bias},
      {"q_bias_grad", &gradients.q_bias_grad},
      {"k_bias_grad", &gradients.k_bias_grad},
      {"q's out_scale", &call.q_out_scales},
      {"k's out_scale", &call.k_out_scales},
      {"k_scale", &store.k_scales},
      {"v_scale", &store.v_scales},
      {"v", &store.v},
      {"v_cache", &store.v_cache},
      {"k_cache", &shift.k_cache},
      {"slots", &shift.slots},
      {"delta", &shift.deltas},
      {"q_out_grad", &gradients.q_out_grad},
      {"k_out_grad", &gradients.k_out_grad},
      {"q_grad", &gradients.q_grad},
      {"k_grad", &gradients.k_grad},
      {"q_weight_grad", &gradients.q_weight_grad},
      {"k_weight_grad", &gradients.k_weight_grad},
      {"cos", &cos_out},
      {"sin", &sin_out}};
  std::erase_if(all, [](const auto& named) { return !given(*named.second); });
  return all;
}

void Arguments::bind(void* base, void* stream) {
  const auto relocate = [&](void*& data) {
    if (data != nullptr) data = static_cast<std::byte*>(base) + reinterpret_cast<intptr_t>(data);
  };
  for (const auto& [name, tensor] : tensors()) relocate(tensor->data);
  relocate(gradients.workspace);
  relocate(shift.workspace);
  call.norm = has_norm() ? &norm : nullptr;
  call.store = given(store.k_cache) ? &store : nullptr;
  call.stream = shift.stream = stream;
}

ropekit_status Arguments::invoke() const {
  switch (entry) {
    case Entry::shift: return ropekit_rope_shift(rope.get(), &shift);
    case Entry::tables:
      return ropekit_rope_tables(rope.get(), &call.positions, call.seq_len, &cos_out, &sin_out,
                                 call.stream);
    case Entry::norm_backward:
      return ropekit_norm_backward(rope.get(), rope ? nullptr : &tables, &call, &gradients);
    case Entry::rotate: break;
  }
  return rope ? ropekit_rope_apply(rope.get(), &call) : ropekit_apply(&tables, &call);
}

ropekit_tensor Case::add_dense(int32_t dtype, const Shape& shape, ropekit_device device) {
  ropekit_tensor tensor =
      ropekit_dense(nullptr, dtype, static_cast<int32_t>(shape.size()), shape.data());
  tensor.device = device;
  Random junk(memory.size());
  set_offset(tensor, memory.reserve(element_count(tensor) * bytes_of(dtype), 0, junk));
  return tensor;
}

std::ostream& operator<<(std::ostream& out, const Case& test) {
  constexpr std::array kEntries{"rotate", "shift", "tables", "norm_backward"};
  constexpr std::array kLayouts{"none", "bshd", "sbhd", "bhsd", "thd", "bsd", "htd", "unknown"};
  constexpr std::array kTypes{"",      "float32", "float16", "bfloat16", "float64",
                              "int32", "int64",   "e4m3",    "e5m2",     "int16"};
  Arguments arguments = test.arguments;
  const ropekit_call& call = arguments.call;
  const ropekit_window& window = test.window;
  out << kEntries.at(static_cast<size_t>(arguments.entry))
      << (arguments.rope ? " with a rope" : " with tables") << ", layout "
      << kLayouts.at(call.layout) << ", flags " << call.flags << ", offset "
      << call.offset + arguments.shift.delta << "\n  pairing " << window.pairing << ", rotary_dim "
      << window.rotary_dim << ", rotary_offset " << window.rotary_offset << ", blocks "
      << window.blocks << ", rounding " << arguments.tables.rounding << ", grid_width "
      << arguments.tables.grid_width << ", axes " << test.axes.size() << ", amplitude "
      << test.amplitude << "\n  scales " << arguments.store.k_scale << " and "
      << arguments.store.v_scale << ", eps " << arguments.norm.eps << ", weight_offset "
      << arguments.norm.weight_offset << ", kind " << arguments.norm.kind << ", norm flags "
      << arguments.norm.flags << ", out scales " << call.q_out_scale << " and " << call.k_out_scale
      << ", over " << arguments.norm.over << ", seq_len " << call.seq_len << '\n';
  for (const auto& [name, tensor] : arguments.tensors()) {
    out << "  " << name << ": " << kTypes.at(tensor->dtype) << " at " << offset_of(*tensor);
    for (int dim = 0; dim < std::min(tensor->ndim, ROPEKIT_MAX_DIMS); ++dim) {
      out << (dim == 0 ? ", size:stride " : " ") << tensor->shape[dim] << ':'
          << tensor->strides[dim];
    }
    out << '\n';
  }
  return out;
}

}  // namespace ropekit::test
