// The formulas that stretch a RoPE to a longer context, in float64.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "ropekit/ropekit.h"

namespace ropekit::frequencies {

// In the order of ropekit_scaling_type.
inline constexpr std::array<std::string_view, 7> kScalingNames{
    "default", "linear", "dynamic", "yarn", "llama3", "longrope", "proportional"};

// A ropekit_scaling that owns its lists. As there, zero means "not given".
struct Scaling {
  ropekit_scaling values{};  // its pointers are not used
  std::vector<double> short_factor;
  std::vector<double> long_factor;
  double attn_factor = 0;  // multiplies YaRN's amplitude; completing moves it to attention_factor

  [[nodiscard]] bool is(ropekit_scaling_type type) const { return values.rope_type == type; }
  [[nodiscard]] std::string_view name() const {
    return kScalingNames.at(static_cast<size_t>(values.rope_type));
  }
};

// Calls visit(key, field, used) for each of transformers' keys, where `used` tells whether this
// scaling's formula reads it. Validation, reading and writing all go by this one list.
template <class AnyScaling, class Visit>
void for_each_key(AnyScaling& scaling, const Visit& visit) {
  auto& values = scaling.values;
  const bool dynamic = scaling.is(ROPEKIT_SCALING_DYNAMIC);
  const bool yarn = scaling.is(ROPEKIT_SCALING_YARN);
  const bool llama3 = scaling.is(ROPEKIT_SCALING_LLAMA3);
  const bool longrope = scaling.is(ROPEKIT_SCALING_LONGROPE);
  visit("factor", values.factor, !scaling.is(ROPEKIT_SCALING_DEFAULT));
  visit("original_max_position_embeddings", values.original_max_position_embeddings, true);
  visit("max_position_embeddings", values.max_position_embeddings, true);
  visit("attention_factor", values.attention_factor, yarn || longrope);
  visit("attn_factor", scaling.attn_factor, yarn);
  visit("alpha", values.alpha, dynamic);
  visit("beta_fast", values.beta_fast, yarn);
  visit("beta_slow", values.beta_slow, yarn);
  visit("mscale", values.mscale, yarn);
  visit("mscale_all_dim", values.mscale_all_dim, yarn);
  visit("truncate", values.no_truncate, yarn);
  visit("low_freq_factor", values.low_freq_factor, llama3);
  visit("high_freq_factor", values.high_freq_factor, llama3);
  visit("short_factor", scaling.short_factor, longrope);
  visit("long_factor", scaling.long_factor, longrope);
  visit("short_mscale", values.short_mscale, longrope);
  visit("long_mscale", values.long_mscale, longrope);
  visit("partial_rotary_factor", values.partial_rotary_factor,
        scaling.is(ROPEKIT_SCALING_PROPORTIONAL));
}

// Whether max_position_embeddings would make a difference, if only as the default of another key.
bool reads_max_length(const Scaling& scaling);

// Refuses a scaling that is incomplete or makes no sense. Otherwise fills in its defaults, and
// drops the lengths that its formula doesn't read. The functions below take such a scaling.
Scaling complete_scaling(Scaling scaling, double theta, int64_t rotary_dim);

// The longest sequence that still has the short-context frequencies; 0 if the length never matters.
int64_t short_context_length(const Scaling& scaling);

// A seq_len of 0 stands for short context.
std::vector<double> scaled_frequencies(const Scaling& scaling, double theta, int64_t rotary_dim,
                                       int64_t seq_len);
double amplitude(const Scaling& scaling, int64_t seq_len);
double softmax_factor(const Scaling& scaling);

}  // namespace ropekit::frequencies
