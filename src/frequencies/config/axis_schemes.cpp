#include "frequencies/config/axis_schemes.hpp"

#include <array>
#include <initializer_list>
#include <numeric>

#include "core/error.hpp"
#include "core/frequencies.hpp"
#include "frequencies/config/scaling_dict.hpp"

namespace ropekit::frequencies {
namespace {

using core::require;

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

std::vector<int32_t> axes_in(std::string_view scheme, const Field& sections, int64_t pairs) {
  const auto axes_by = [&](const auto& axis_of) {
    std::vector<int32_t> axes;
    for (int64_t pair = 0; pair < pairs; ++pair) axes.push_back(axis_of(pair));
    return axes;
  };
  if (scheme == "alternate") {
    if (sections) sections.refuse("be left out, since this model's two axes take turns");
    return axes_by([](int64_t pair) { return pair % 2 == 0 ? 0 : 1; });
  }
  const Sections counts = read_sections(sections);
  if (scheme == "cycles") return axes_by([&](int64_t pair) { return in_cycles(counts, pair); });
  require(counts[0] + counts[1] + counts[2] == pairs, "mrope_section must add up to the ", pairs,
          " pairs of rotary_dim ", 2 * pairs, ", but is ", sections.shown());
  if (scheme == "runs") return axes_by([&](int64_t pair) { return in_runs(counts, pair); });
  if (counts[0] != counts[1]) sections.refuse("give height and width equal shares");
  return axes_by([&](int64_t pair) { return with_time_last(counts, pair); });
}

// The values that the dicts and the top level give these keys, in that order.
std::vector<Field> values_of(const Model& model, std::span<const Field> dicts,
                             std::initializer_list<std::string_view> keys) {
  std::vector<Field> values;
  for (const Field& dict : dicts) {
    for (const std::string_view key : keys) values.push_back(dict[key]);
  }
  values.push_back(model.given(*keys.begin()));
  std::erase_if(values, [](const Field& value) { return !value; });
  return values;
}

}  // namespace

Axes read_axes(const Model& model, std::span<const Field> dicts, int64_t pairs) {
  Field in_dict;
  Field sign;  // that the model has several axes
  for (const Field& dict : dicts) {
    check_axis_keys(dict);
    in_dict = in_dict | dict["mrope_section"];
    for (const char* key : {"type", "rope_type"}) {
      if (dict[key].shown() == "\"mrope\"") sign = dict[key];
    }
  }
  const Field at_top = model.given("mrope_section");
  const auto flags = values_of(model, dicts, {"mrope_interleaved", "interleaved"});
  const bool cycles = !flags.empty() && flags.front().boolean();
  sign = in_dict | at_top | (cycles ? flags.front() : sign);

  const Field known = model.fact("axes");
  if (!known && !sign) return {};
  require(known || (!model.is_known() && cycles && (in_dict | at_top)), sign.path(), " is ",
          sign.shown(), ", but how ", model.label(),
          " shares its pairs among the axes is unknown: give axes");
  const std::string scheme = known ? known.text() : "cycles";
  for (const Field& flag : flags) {
    require(scheme != (flag.boolean() ? "runs" : "cycles"), flag.path(), " is ", flag.shown(),
            ", but the axes of ", model.label(), " come in ", scheme, ": give axes to settle it");
  }

  const Field sections = in_dict | (known ? model.default_of("mrope_section") : at_top);
  Axes axes{.of_pair = axes_in(scheme, sections, pairs), .is_default = known && !in_dict};
  require(!at_top || axes_in(scheme, at_top, pairs) == axes.of_pair, at_top.path(), " is ",
          at_top.shown(), ", but ", model.label(), " does not read it there, and would use ",
          sections.shown(), ": move it beside rope_type, or give axes");
  return axes;
}

std::vector<int64_t> read_axial_widths(const Model& model, int64_t rotary_dim) {
  const Field list = model.is_known() ? Field() : model.given("axes_dims");
  std::vector<int64_t> widths;
  for (const Field& width : list.items(core::kMaxAxes)) {
    widths.push_back(width.integer(2, 2 * int64_t{core::kMaxPairs}));
  }
  if (widths.empty()) return widths;
  for (const Field& other : model.in_any_spelling("axes_dims")) {
    if (!other.equals(list)) other.refuse("agree with " + list.path());
  }
  // Some models count pairs there, or leave channels out.
  require(std::reduce(widths.begin(), widths.end()) == rotary_dim, list.path(), " is ",
          list.shown(), ", which does not add up to the ", rotary_dim,
          " channels that turn: build this RoPE with Rope.axial");
  return widths;
}

}  // namespace ropekit::frequencies
