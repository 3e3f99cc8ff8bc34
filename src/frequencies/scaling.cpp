#include "frequencies/scaling.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <type_traits>
#include <utility>

#include "core/error.hpp"

namespace ropekit::frequencies {
namespace {

using core::require;

constexpr double kTurn = 2 * std::numbers::pi;

// ---- Validation --------------------------------------------------------------------------------

void check_values(const Scaling& scaling, int64_t pairs) {
  for_each_key(scaling, [&]<class T>(const char* key, const T& field, bool used) {
    require(used || field == T{}, "scaling.", key, " has no meaning for rope_type \"",
            scaling.name(), "\"");
    if constexpr (std::is_arithmetic_v<T>) {
      require(field >= 0 && std::isfinite(static_cast<double>(field)), "scaling.", key,
              " must be positive and finite, but got ", field);
    } else if (used) {
      require(std::ssize(field) == pairs, "scaling.", key, " must have one value per pair, ", pairs,
              ", but has ", field.size());
      for (const double value : field) {
        require(value > 0 && std::isfinite(value), "scaling.", key,
                " must hold positive, finite values, but holds ", value);
      }
    }
  });
}

template <class T>
void need(const Scaling& scaling, T value, const char* key) {
  require(value != 0, "rope_type \"", scaling.name(), "\" needs scaling.", key);
}

void fill(double& value, double fallback) {
  if (value == 0) value = fallback;
}

bool reads_trained_length(const Scaling& scaling) {
  return scaling.is(ROPEKIT_SCALING_YARN) || scaling.is(ROPEKIT_SCALING_LLAMA3) ||
         scaling.is(ROPEKIT_SCALING_LONGROPE);
}

// The trained length is the model's whole length unless it is given apart.
void fill_trained_length(Scaling& scaling) {
  int64_t& trained = scaling.values.original_max_position_embeddings;
  if (trained == 0) trained = scaling.values.max_position_embeddings;
  need(scaling, trained, "original_max_position_embeddings");
}

void fill_factor_from_lengths(ropekit_scaling& values) {
  fill(values.factor, static_cast<double>(values.max_position_embeddings) /
                          static_cast<double>(values.original_max_position_embeddings));
}

void complete_dynamic(Scaling& scaling, int64_t rotary_dim) {
  ropekit_scaling& values = scaling.values;
  require(rotary_dim > 2, "rope_type \"dynamic\" needs a rotary_dim above 2, but got ", rotary_dim);
  if (values.alpha != 0) {
    values.factor = 0;
    values.max_position_embeddings = 0;
  } else {
    need(scaling, values.factor, "factor");
    need(scaling, values.max_position_embeddings, "max_position_embeddings");
  }
}

void complete_yarn(Scaling& scaling, double theta) {
  ropekit_scaling& values = scaling.values;
  fill_trained_length(scaling);
  fill_factor_from_lengths(values);
  need(scaling, values.factor, "factor");
  fill(values.beta_fast, 32);
  fill(values.beta_slow, 1);
  require(values.beta_fast >= values.beta_slow, "scaling.beta_fast must be at least beta_slow, ",
          values.beta_slow, ", but got ", values.beta_fast);
  require(theta > 1, "rope_type \"yarn\" needs a theta above 1, but got ", theta);
  values.no_truncate = values.no_truncate != 0 ? 1 : 0;
  const double gain = std::exchange(scaling.attn_factor, 0);
  if (gain != 0 && gain != 1) values.attention_factor = gain * amplitude(scaling, 0);
}

void complete_llama3(Scaling& scaling) {
  const ropekit_scaling& values = scaling.values;
  need(scaling, values.factor, "factor");
  need(scaling, values.low_freq_factor, "low_freq_factor");
  need(scaling, values.high_freq_factor, "high_freq_factor");
  fill_trained_length(scaling);
  require(values.high_freq_factor >= values.low_freq_factor,
          "scaling.high_freq_factor must be at least low_freq_factor, ", values.low_freq_factor,
          ", but got ", values.high_freq_factor);
}

void complete_longrope(Scaling& scaling) {
  ropekit_scaling& values = scaling.values;
  fill_trained_length(scaling);
  require(values.original_max_position_embeddings > 1,
          "scaling.original_max_position_embeddings must be above 1, but got 1");
  fill_factor_from_lengths(values);
  if (values.short_mscale != 0 || values.long_mscale != 0) {
    need(scaling, values.short_mscale, "short_mscale beside long_mscale");
    need(scaling, values.long_mscale, "long_mscale beside short_mscale");
  } else if (values.attention_factor == 0) {
    need(scaling, values.factor, "factor, max_position_embeddings or attention_factor");
  }
}

void complete_proportional(ropekit_scaling& values) {
  fill(values.factor, 1);
  fill(values.partial_rotary_factor, 1);
  require(values.partial_rotary_factor <= 1,
          "scaling.partial_rotary_factor must be at most 1, but got ",
          values.partial_rotary_factor);
}

// ---- Formulas ----------------------------------------------------------------------------------

bool is_long(const Scaling& scaling, int64_t seq_len) {
  const int64_t limit = short_context_length(scaling);
  return limit != 0 && seq_len > limit;
}

double dynamic_theta(const Scaling& scaling, double theta, double width, int64_t seq_len) {
  const ropekit_scaling& values = scaling.values;
  double stretch = values.alpha != 0 ? values.alpha : 1;
  if (is_long(scaling, seq_len)) {
    const auto trained = static_cast<double>(values.max_position_embeddings);
    stretch += values.factor * (static_cast<double>(seq_len) - trained) / trained;
  }
  return theta * std::pow(stretch, width / (width - 2));
}

// YaRN and Llama 3 both keep the fast pairs, divide the slow ones by the factor, and blend between.
double blend(double share_divided, double factor) {
  const double share = std::clamp(share_divided, 0.0, 1.0);
  return 1 - share + share / factor;
}

double yarn_multiplier(const ropekit_scaling& values, double theta, double width, double pair) {
  const auto pair_that_turns = [&](double times) {
    const auto trained = static_cast<double>(values.original_max_position_embeddings);
    return width * std::log(trained / (kTurn * times)) / (2 * std::log(theta));
  };
  const double fast = pair_that_turns(values.beta_fast);
  const double slow = pair_that_turns(values.beta_slow);
  const double low = std::max(values.no_truncate != 0 ? fast : std::floor(fast), 0.0);
  double high = std::min(values.no_truncate != 0 ? slow : std::ceil(slow), width - 1);
  if (low == high) high += 0.001;
  return blend((pair - low) / (high - low), values.factor);
}

double llama3_multiplier(const ropekit_scaling& values, double frequency) {
  const double turns =
      static_cast<double>(values.original_max_position_embeddings) * frequency / kTurn;
  // Llama 4 Scout has equal bounds, which makes the blend a step.
  if (turns >= values.high_freq_factor) return 1;
  const double span = values.high_freq_factor - values.low_freq_factor;
  return blend(span > 0 ? (values.high_freq_factor - turns) / span : 1, values.factor);
}

double yarn_gain(const ropekit_scaling& values, double mscale) {
  return values.factor <= 1 ? 1 : 1 + 0.1 * mscale * std::log(values.factor);
}

}  // namespace

bool reads_max_length(const Scaling& scaling) {
  const ropekit_scaling& values = scaling.values;
  if (scaling.is(ROPEKIT_SCALING_DYNAMIC)) return values.alpha == 0;
  return reads_trained_length(scaling) &&
         (values.original_max_position_embeddings == 0 || values.factor == 0);
}

Scaling complete_scaling(Scaling scaling, double theta, int64_t rotary_dim) {
  ropekit_scaling& values = scaling.values;
  require(values.rope_type >= 0 && values.rope_type < std::ssize(kScalingNames),
          "scaling.rope_type must be a ropekit_scaling_type, but got ", values.rope_type);
  check_values(scaling, rotary_dim / 2);
  switch (values.rope_type) {
    case ROPEKIT_SCALING_LINEAR: need(scaling, values.factor, "factor"); break;
    case ROPEKIT_SCALING_DYNAMIC: complete_dynamic(scaling, rotary_dim); break;
    case ROPEKIT_SCALING_YARN: complete_yarn(scaling, theta); break;
    case ROPEKIT_SCALING_LLAMA3: complete_llama3(scaling); break;
    case ROPEKIT_SCALING_LONGROPE: complete_longrope(scaling); break;
    case ROPEKIT_SCALING_PROPORTIONAL: complete_proportional(values); break;
    default: break;
  }
  if (!reads_trained_length(scaling)) values.original_max_position_embeddings = 0;
  if (!scaling.is(ROPEKIT_SCALING_DYNAMIC)) values.max_position_embeddings = 0;
  return scaling;
}

int64_t short_context_length(const Scaling& scaling) {
  if (scaling.is(ROPEKIT_SCALING_DYNAMIC)) return scaling.values.max_position_embeddings;
  if (scaling.is(ROPEKIT_SCALING_LONGROPE)) return scaling.values.original_max_position_embeddings;
  return 0;
}

std::vector<double> scaled_frequencies(const Scaling& scaling, double theta, int64_t rotary_dim,
                                       int64_t seq_len) {
  const ropekit_scaling& values = scaling.values;
  const auto width = static_cast<double>(rotary_dim);
  if (scaling.is(ROPEKIT_SCALING_DYNAMIC)) theta = dynamic_theta(scaling, theta, width, seq_len);
  const auto& divisors = is_long(scaling, seq_len) ? scaling.long_factor : scaling.short_factor;
  const double turning_pairs = std::floor(values.partial_rotary_factor * width / 2);

  std::vector<double> result(static_cast<size_t>(rotary_dim / 2));
  for (size_t index = 0; index < result.size(); ++index) {
    const auto pair = static_cast<double>(index);
    double& frequency = result[index];
    frequency = std::pow(theta, -2 * pair / width);
    switch (values.rope_type) {
      case ROPEKIT_SCALING_LINEAR: frequency /= values.factor; break;
      case ROPEKIT_SCALING_YARN: frequency *= yarn_multiplier(values, theta, width, pair); break;
      case ROPEKIT_SCALING_LLAMA3: frequency *= llama3_multiplier(values, frequency); break;
      case ROPEKIT_SCALING_LONGROPE: frequency /= divisors[index]; break;
      case ROPEKIT_SCALING_PROPORTIONAL:
        frequency = pair < turning_pairs ? frequency / values.factor : 0;
        break;
      default: break;
    }
  }
  return result;
}

double amplitude(const Scaling& scaling, int64_t seq_len) {
  const ropekit_scaling& values = scaling.values;
  if (values.short_mscale != 0) {
    return is_long(scaling, seq_len) ? values.long_mscale : values.short_mscale;
  }
  if (values.attention_factor != 0) return values.attention_factor;
  if (scaling.is(ROPEKIT_SCALING_YARN)) {
    if (values.mscale == 0 || values.mscale_all_dim == 0) return yarn_gain(values, 1);
    return yarn_gain(values, values.mscale) / yarn_gain(values, values.mscale_all_dim);
  }
  if (scaling.is(ROPEKIT_SCALING_LONGROPE) && values.factor > 1) {
    const auto trained = static_cast<double>(values.original_max_position_embeddings);
    return std::sqrt(1 + std::log(values.factor) / std::log(trained));
  }
  return 1;
}

double softmax_factor(const Scaling& scaling) {
  const double gain = yarn_gain(scaling.values, scaling.values.mscale_all_dim);
  return gain * gain;
}

}  // namespace ropekit::frequencies
