#include "frequencies/config/model_types.hpp"

#include <algorithm>
#include <array>

namespace ropekit::frequencies {
namespace {

struct Row {
  std::string_view model_type;
  std::string_view json;
};

#include "frequencies/config/model_types.inc"

}  // namespace

Field model_type_row(std::string_view model_type) {
  for (const Row& row : kRows) {
    if (row.model_type == model_type) return Field::parse(row.json, "the table of model types");
  }
  return {};
}

bool is_model_type_without_rope(std::string_view model_type) {
  return std::find(kWithoutRope.begin(), kWithoutRope.end(), model_type) != kWithoutRope.end();
}

}  // namespace ropekit::frequencies
