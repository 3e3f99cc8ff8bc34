#include "frequencies/config/axis_schemes.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "core/rotation.hpp"

namespace ropekit::frequencies {
namespace {

enum Axis : int32_t { kTime, kHeight, kWidth };

using Sections = std::array<int64_t, 3>;

Sections read_sections(const Field& list) {
  if (list.items(core::kMaxPairs).size() != 3) list.refuse("have three values");
  const auto section = [&](size_t axis) { return list.item(axis).integer(0, core::kMaxPairs); };
  return {section(0), section(1), section(2)};
}

// Qwen2-VL.
Axis in_runs(const Sections& thw, int64_t pair) {
  if (pair < thw[0]) return kTime;
  return pair < thw[0] + thw[1] ? kHeight : kWidth;
}

// Qwen3-VL.
Axis in_cycles(const Sections& thw, int64_t pair) {
  const auto axis = static_cast<size_t>(pair % 3);
  return pair < 3 * thw.at(axis) ? static_cast<Axis>(axis) : kTime;
}

// ERNIE 4.5 VL.
Axis with_time_last(const Sections& hwt, int64_t pair) {
  if (pair >= hwt[0] + hwt[1]) return kTime;
  return pair % 2 == 0 ? kHeight : kWidth;
}

// Cohere Compass has ERNIE's pairs, with those of height moved in front of those of width.
void gather_by_axis(Settings& settings) {
  spell_out_frequencies(settings);
  std::vector<double> frequencies;
  std::vector<int32_t> axes;
  for (const Axis axis : {kHeight, kWidth, kTime}) {
    for (size_t pair = 0; pair < settings.axes.size(); ++pair) {
      if (settings.axes[pair] != axis) continue;
      frequencies.push_back(settings.inv_freq[pair]);
      axes.push_back(axis);
    }
  }
  settings.inv_freq = frequencies;
  settings.axes = axes;
}

}  // namespace

void spell_out_frequencies(Settings& settings) {
  core::require(settings.scaling.is(ROPEKIT_SCALING_DEFAULT),
                "this model rearranges its frequencies, ",
                "which ropekit does not combine with rope_type \"", settings.scaling.name(), "\"");
  settings.inv_freq = frequencies_of(settings, 0);
  settings.theta = 0;
}

void assign_axes(std::string_view scheme, const Field& sections, Settings& settings) {
  const int64_t pairs = settings.window.rotary_dim / 2;
  const auto assign = [&](const auto& axis_of) {
    for (int64_t pair = 0; pair < pairs; ++pair) settings.axes.push_back(axis_of(pair));
  };
  if (scheme == "alternate") return assign([](int64_t pair) { return pair % 2 == 0 ? 0 : 1; });

  const Sections counts = read_sections(sections);
  if (scheme == "cycles") return assign([&](int64_t pair) { return in_cycles(counts, pair); });
  core::require(counts[0] + counts[1] + counts[2] == pairs, "mrope_section must add up to the ",
                pairs, " pairs of rotary_dim ", 2 * pairs, ", but is ", sections.shown());
  if (scheme == "runs") return assign([&](int64_t pair) { return in_runs(counts, pair); });
  if (counts[0] != counts[1]) sections.refuse("give height and width equal shares");
  assign([&](int64_t pair) { return with_time_last(counts, pair); });
  if (scheme == "time_last_gathered") gather_by_axis(settings);
}

}  // namespace ropekit::frequencies
