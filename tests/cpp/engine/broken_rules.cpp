// The ways in which a valid case is made invalid.
#include "engine/case.hpp"

namespace ropekit::test {
namespace {

// Rules that hold for every tensor.
void break_a_tensor(Case& test, Random& random) {
  const auto tensors = test.arguments.tensors();
  const auto [name, tensor] = tensors[random.bits() % tensors.size()];
  if (element_count(*tensor) == 0) return;
  test.refusal = ROPEKIT_INVALID_VALUE;
  test.refusal_words = name;
  const int64_t dim = random.between(0, tensor->ndim - 1);
  switch (random.between(0, 6)) {
    case 0: tensor->data = nullptr; break;
    case 1: tensor->ndim = random.pick({-1, ROPEKIT_MAX_DIMS + 1}); break;
    case 2: tensor->shape[dim] = random.pick<int64_t>({-1, INT64_MIN}); break;
    case 3: tensor->device.type = 7; break;
    case 4:
      tensor->shape[dim] = std::max<int64_t>(tensor->shape[dim], 2);
      tensor->strides[dim] = random.pick({INT64_MAX, INT64_MIN});
      break;
    case 5:
      if (bytes_of(tensor->dtype) > 1) {
        set_offset(*tensor, offset_of(*tensor) + 1);
        break;
      }
      [[fallthrough]];
    default: tensor->dtype = ROPEKIT_INT16; test.refusal = ROPEKIT_INVALID_TYPE;
  }
}

struct Rule {
  const char* words;
  bool (*breaks)(Arguments& a);  // false, with nothing changed, where the rule does not apply
  ropekit_status status = ROPEKIT_INVALID_VALUE;
};

template <class Field, class Value>
bool set_if(bool applies, Field& field, const Value& value) {
  if (applies) field = value;
  return applies;
}

bool has_data(const ropekit_tensor& tensor) { return given(tensor) && element_count(tensor) > 0; }
bool has_tables(const Arguments& a) { return given(a.tables.cos) || given(a.tables.angles); }
bool has_norm(const Arguments& a) { return a.has_norm(); }
bool has_store(const Arguments& a) { return given(a.store.k_cache); }
bool has_output(const Arguments& a) { return has_data(a.call.q_out); }

// Drops the last index of a dimension.
bool shrink(ropekit_tensor& tensor, int dim, int64_t least_size = 1) {
  return given(tensor) &&
         set_if(tensor.shape[dim] >= least_size, tensor.shape[dim], tensor.shape[dim] - 1);
}

bool expand(ropekit_tensor& tensor) {
  return has_data(tensor) && set_if(tensor.shape[0] > 1, tensor.strides[0], 0);
}

constexpr auto kRules = std::to_array<Rule>({
    {"layout", [](Arguments& a) { return set_if(a.call.q.ndim == 4, a.call.layout, 0); }},
    {"layout", [](Arguments& a) { return set_if(a.call.q.ndim == 3, a.call.layout, ROPEKIT_BSHD); }},
    {"layout", [](Arguments& a) { return set_if(given(a.call.q), a.call.layout, 7); }},
    {"flags", [](Arguments& a) { return set_if(given(a.call.q), a.call.flags, 64U); }},
    {"offsets", [](Arguments& a) { return set_if(given(a.call.q), a.call.offset, INT64_MIN); }},
    {"adjoint",
     [](Arguments& a) { return set_if(has_norm(a) || has_store(a), a.call.flags, ROPEKIT_ADJOINT); }},
    {"k", [](Arguments& a) { return shrink(a.call.k, Dims::of(a.call.layout).step); }},
    {"out", [](Arguments& a) { return shrink(a.call.q_out, 0); }},
    {"out", [](Arguments& a) { return set_if(given(a.call.k_out), a.call.k_out.dtype, 0); }},
    {"overlap", [](Arguments& a) { return expand(a.call.q_out); }},
    {"overlap", [](Arguments& a) { return expand(a.store.k_cache) || expand(a.shift.k_cache); }},
    {"overlap", [](Arguments& a) { return expand(a.gradients.q_grad) || expand(a.sin_out); }},
    {"overlap", [](Arguments& a) { return set_if(has_data(a.cos_out), a.sin_out, a.cos_out); }},
    {"overlap",
     [](Arguments& a) {
       const bool plain = a.entry == Entry::rotate && !has_norm(a) && !has_store(a);
       return set_if(plain && has_data(a.call.q) && !given(a.call.q_out), a.call.k, a.call.q);
     }},
    {"overlap",
     [](Arguments& a) {
       const bool applies = has_output(a) && a.call.q.strides[a.call.q.ndim - 1] != 0;
       const int channel = Dims::of(a.call.layout).channel();
       return set_if(applies, a.call.q_out, slice(a.call.q, channel, 1, a.call.q.shape[channel]));
     }},
    {"overlap",
     [](Arguments& a) {
       const bool applies = has_data(a.store.k_cache) && has_data(a.call.q) &&
                            bytes_of(a.store.k_cache.dtype) <= bytes_of(a.call.q.dtype);
       return set_if(applies, a.store.k_cache.data, a.call.q.data);
     }},
    {"overlap",
     [](Arguments& a) {
       return set_if(has_data(a.gradients.q_grad), a.gradients.q_grad, a.call.q);
     }},
    {"pairing", [](Arguments& a) { return set_if(has_tables(a), a.tables.window.pairing, 3); }},
    {"blocks", [](Arguments& a) { return set_if(has_tables(a), a.tables.window.blocks, -1); }},
    {"blocks", [](Arguments& a) { return set_if(has_tables(a), a.tables.window.blocks, 9973); }},
    {"rotary_dim", [](Arguments& a) { return set_if(has_tables(a), a.tables.window.rotary_dim, 3); }},
    {"rotary_dim",
     [](Arguments& a) { return set_if(has_tables(a), a.tables.window.rotary_dim, INT64_MAX - 1); }},
    {"rotary_offset",
     [](Arguments& a) { return set_if(has_tables(a), a.tables.window.rotary_offset, INT64_MAX); }},
    {"rotary_offset",
     [](Arguments& a) { return set_if(has_tables(a), a.tables.window.rotary_offset, INT64_MIN); }},
    {"rotary_offset",
     [](Arguments& a) { return set_if(has_tables(a), a.tables.window.rotary_offset, -1); }},
    {"in place",
     [](Arguments& a) {
       const bool in_place = a.entry == Entry::rotate && has_data(a.call.q) && !has_output(a);
       return set_if(has_tables(a) && in_place, a.tables.window.pairing, 2);
     }},
    {"rounding", [](Arguments& a) { return set_if(has_tables(a) && !has_norm(a) && given(a.call.positions), a.tables.rounding, 2); }},
    {"eager", [](Arguments& a) { return set_if(has_tables(a) && has_norm(a) && (a.norm.flags & ROPEKIT_NORM_ROUND_BETWEEN) == 0, a.tables.rounding, 1); }},
    {"sin", [](Arguments& a) { return set_if(given(a.tables.sin), a.tables.sin.dtype, 0); }},
    {"sin", [](Arguments& a) { return shrink(a.tables.sin, 0) || shrink(a.sin_out, 0); }},
    {"angles", [](Arguments& a) { return set_if(given(a.tables.cos), a.tables.angles, a.tables.cos); }},
    {"positions",
     [](Arguments& a) { return set_if(given(a.call.positions), a.call.positions.dtype, ROPEKIT_BFLOAT16); },
     ROPEKIT_INVALID_TYPE},
    {"positions",
     [](Arguments& a) { return given(a.call.q) && a.call.positions.ndim > 0 && shrink(a.call.positions, a.call.positions.ndim - 1, 3); }},
    {"offsets", [](Arguments& a) { return shrink(a.call.offsets, 0, 3); }},
    {"cu_seqlens", [](Arguments& a) { return set_if(given(a.call.cu_seqlens), a.call.cu_seqlens.shape[0], 0); }},
    {"q_weight", [](Arguments& a) { return set_if(given(a.norm.q_weight), a.norm.q_weight.ndim, 0); }},
    {"k_weight", [](Arguments& a) { return set_if(given(a.norm.k_weight) && given(a.norm.q_weight), a.norm.k_weight.dtype, 0); }},
    {"over", [](Arguments& a) { return set_if(has_norm(a), a.norm.over, 9); }},
    {"over", [](Arguments& a) { return set_if(a.norm.q_weight.ndim == 2 && a.norm.over != ROPEKIT_OVER_UNROTATED, a.norm.over, 0); }},
    {"workspace",
     [](Arguments& a) {
       size_t& bytes = a.shift.workspace_bytes;
       return set_if(bytes > 0, bytes, bytes - 1);
     }},
    {"kind", [](Arguments& a) { return set_if(has_norm(a), a.norm.kind, 2); }},
    {"norm.flags", [](Arguments& a) { return set_if(has_norm(a), a.norm.flags, 64); }},
    {"k_bias", [](Arguments& a) { return given(a.norm.k_weight) && shrink(a.norm.k_bias, 0); }},
    {"out_scale", [](Arguments& a) { return set_if(a.entry == Entry::rotate, a.call.q_out_scale, kNan); }},
    {"k_scale", [](Arguments& a) { return shrink(a.store.k_scales, 0, 3); }},
    {"heads", [](Arguments& a) { return a.tables.cos.ndim == 4 && shrink(a.tables.cos, 2) && shrink(a.tables.sin, 2); }},
    {"eps", [](Arguments& a) { return set_if(has_norm(a), a.norm.eps, -1e-6); }},
    {"weight_offset", [](Arguments& a) { return set_if(has_norm(a), a.norm.weight_offset, kNan); }},
    {"k_scale", [](Arguments& a) { return set_if(has_store(a) && !given(a.store.k_scales), a.store.k_scale, 0); }},
    {"v_scale", [](Arguments& a) { return set_if(given(a.store.v), a.store.v_scale, kInfinity); }},
    {"k_cache", [](Arguments& a) { return shrink(a.store.k_cache, 3); }},
    {"v_cache", [](Arguments& a) { return shrink(a.store.v_cache, 0); }},
    {"v_cache", [](Arguments& a) { return set_if(given(a.store.v), a.store.v_cache.dtype, 0); }},
    {"slots", [](Arguments& a) { return shrink(a.store.slots, 0); }},
    {"delta", [](Arguments& a) { return shrink(a.shift.deltas, 0); }},
    {"q_weight_grad", [](Arguments& a) { return shrink(a.gradients.q_weight_grad, 0); }},
    {"workspace",
     [](Arguments& a) {
       size_t& bytes = a.gradients.workspace_bytes;
       return set_if(bytes > 0, bytes, bytes - 1);
     }},
});

}  // namespace

void break_a_rule(Case& test, Random& random) {
  if (random.percent(25)) return break_a_tensor(test, random);
  for (int attempt = 0; attempt < 4; ++attempt) {
    const Rule& rule = kRules[random.bits() % kRules.size()];
    if (!rule.breaks(test.arguments)) continue;
    test.refusal = rule.status;
    test.refusal_words = rule.words;
    return;
  }
}

}  // namespace ropekit::test
