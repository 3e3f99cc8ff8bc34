#include "frequencies/config/description.hpp"

#include <nlohmann/json.hpp>
#include <type_traits>

namespace ropekit::frequencies {
namespace {

using Json = nlohmann::ordered_json;

Json scaling_dict(const Scaling& scaling) {
  Json dict{{"rope_type", scaling.name()}};
  for_each_key(scaling, [&]<class T>(const char* key, const T& field, bool /*used*/) {
    if (field == T{}) return;
    // The only flag is no_truncate, whose key has the opposite sense.
    dict[key] = std::is_same_v<T, int32_t> ? Json(false) : Json(field);
  });
  return dict;
}

Json keywords_of(const Settings& settings) {
  Json keywords{{"head_dim", settings.head_dim}};
  if (!settings.axial_widths.empty()) keywords["widths"] = settings.axial_widths;
  if (settings.inv_freq.empty()) {
    keywords["theta"] = settings.theta;
  } else {
    keywords["inv_freq"] = settings.inv_freq;
  }
  if (!settings.scaling.is(ROPEKIT_SCALING_DEFAULT)) {
    keywords["scaling"] = scaling_dict(settings.scaling);
  }
  if (!settings.axes.empty()) keywords["axes"] = settings.axes;
  keywords["pairing"] = kPairingNames.at(static_cast<size_t>(settings.window.pairing));
  keywords["rotary_dim"] = settings.window.rotary_dim;
  keywords["rotary_offset"] = settings.window.rotary_offset;
  keywords["blocks"] = settings.window.blocks;
  return keywords;
}

}  // namespace

std::string spec_of(const Settings& settings) {
  Json spec{{"format", kSpecFormat}};
  spec.update(keywords_of(settings));
  return spec.dump();
}

}  // namespace ropekit::frequencies
