#include "frequencies/config/json.hpp"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.hpp"

namespace ropekit::frequencies {
namespace {

using Json = nlohmann::json;
using core::require;

constexpr size_t kMaxShown = 80;
constexpr size_t kMaxMembers = 64;

// ASCII only, so that a message is valid text and moves no terminal's cursor.
std::string escaped(std::string_view text) {
  return Json(text.substr(0, kMaxShown)).dump(-1, ' ', true, Json::error_handler_t::replace);
}

// Stops early, so that showing a huge value costs no more than showing a small one.
void append_start(const Json& value, std::string& text) {
  if (!value.is_structured()) {
    text += value.is_string() ? escaped(value.get_ref<const std::string&>()) : value.dump();
    return;
  }
  text += value.is_array() ? '[' : '{';
  for (auto item = value.begin(); item != value.end() && text.size() <= kMaxShown; ++item) {
    if (item != value.begin()) text += ',';
    if (value.is_object()) text += escaped(item.key()) + ':';
    append_start(*item, text);
  }
  text += value.is_array() ? ']' : '}';
}

std::string shortened(std::string text) {
  if (text.size() > kMaxShown) text.replace(kMaxShown, std::string::npos, "...");
  return text;
}

size_t end_of_string(std::string_view text, size_t quote) {
  size_t at = quote + 1;
  while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
  return std::min(at + 1, text.size());
}

size_t non_finite_length(std::string_view text) {
  for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
    if (text.starts_with(word)) return word.size();
  }
  return 0;
}

// Enforces the limits before any tree is built, and puts Python's non-finite numbers in quotes. As
// strings they are harmless in unrelated keys, and refused where a number is needed.
std::string screened(std::string_view text, std::string_view name) {
  require(text.size() <= kMaxJsonBytes, name, " is larger than the limit of ", kMaxJsonBytes >> 20,
          " MiB");
  std::string result;
  result.reserve(text.size());
  int depth = 0;
  size_t values = 0;
  for (size_t at = 0, length = 0; at < text.size(); at += length) {
    const char next = text[at];
    length = non_finite_length(text.substr(at));
    if (length != 0) {
      result.append("\"").append(text, at, length).append("\"");
      continue;
    }
    length = next == '"' ? end_of_string(text, at) - at : 1;
    // The parser would take a zero byte for the end of the text.
    result.append(next == '\0' ? "?" : text.substr(at, length));
    if (next == '{' || next == '[') ++depth;
    if (next == '}' || next == ']') --depth;
    if (next == '{' || next == '[' || next == ',') ++values;
    require(depth <= kMaxJsonDepth, name, " is nested deeper than the limit of ", kMaxJsonDepth);
    require(values <= kMaxJsonValues, name, " has more values than the limit of ", kMaxJsonValues);
  }
  return result;
}

// The parser's message, less its error number and its echo of raw bytes.
std::string reason(const Json::exception& error) {
  std::string_view message = error.what();
  message.remove_prefix(message.find("] ") + 2);
  return std::string(message.substr(0, std::min(message.find("; last read"), 3 * kMaxShown)));
}

}  // namespace

std::string in_quotes(std::string_view text) { return shortened(escaped(text)); }

Field::Field(std::shared_ptr<const Json> value, std::string path)
    : value_(std::move(value)), path_(std::move(path)) {}

Field Field::parse(std::string_view text, std::string_view name) {
  require(!text.empty(), name, " is empty");
  require(!text.starts_with("\xFF\xFE") && !text.starts_with("\xFE\xFF"), name,
          " is UTF-16 text, but JSON must be saved as UTF-8");
  std::shared_ptr<const Json> root;
  try {
    root = std::make_shared<Json>(Json::parse(screened(text, name)));
  } catch (const Json::exception& error) {
    core::fail(ROPEKIT_INVALID_VALUE, name, " is not valid JSON: ", reason(error));
  }
  if (!root->is_object()) Field(root, std::string(name)).refuse("be a JSON object");
  return {root, ""};
}

Field::operator bool() const { return value_ && !value_->is_null(); }
bool Field::is_number() const { return value_ && value_->is_number(); }
bool Field::is_object() const { return value_ && value_->is_object(); }
bool Field::is_list() const { return value_ && value_->is_array(); }
bool Field::is_text() const { return value_ && value_->is_string(); }
bool Field::is_boolean() const { return value_ && value_->is_boolean(); }

std::string Field::shown() const {
  if (!value_) return "nothing";
  std::string text;
  append_start(*value_, text);
  return shortened(text);
}

bool Field::equals(const Field& other) const { return *this && other && *value_ == *other.value_; }

Field Field::operator[](std::string_view key) const {
  const bool plain = key.size() <= kMaxShown && std::all_of(key.begin(), key.end(), [](char c) {
                       return c > ' ' && c <= '~';
                     });
  std::string path =
      path_ + (path_.empty() ? "" : ".") + (plain ? std::string(key) : in_quotes(key));
  if (!has_members()) return missing(std::move(path));
  const auto member = value_->find(std::string(key));
  if (member == value_->end()) return missing(std::move(path));
  return {{value_, &*member}, std::move(path)};
}

Field Field::item(size_t index) const {
  require(has_items() && index < value_->size(), path_, " must have at least ", index + 1,
          " values, but has ", is_list() ? value_->size() : 0);
  return {{value_, &(*value_)[index]}, path_ + "[" + std::to_string(index) + "]"};
}

bool Field::has_members() const {
  if (*this && !is_object()) refuse("be an object", ROPEKIT_INVALID_TYPE);
  return *this && !value_->empty();
}

bool Field::has_items() const {
  if (*this && !is_list()) refuse("be a list", ROPEKIT_INVALID_TYPE);
  return *this && !value_->empty();
}

bool Field::holds_an_object() const {
  if (!has_members()) return false;
  // Each layer asks this, so a huge object would make the reader slow.
  require(value_->size() <= kMaxMembers, path_, " must have at most ", kMaxMembers,
          " keys, but has ", value_->size());
  return std::any_of(value_->begin(), value_->end(),
                     [](const Json& member) { return member.is_object(); });
}

std::vector<std::string> Field::keys() const {
  std::vector<std::string> keys;
  if (!has_members()) return keys;
  for (auto member = value_->begin(); member != value_->end(); ++member) {
    keys.push_back(member.key());
  }
  return keys;
}

std::vector<Field> Field::items(size_t most) const {
  std::vector<Field> items;
  if (!has_items()) return items;
  require(value_->size() <= most, path_, " must have at most ", most, " values, but has ",
          value_->size());
  while (items.size() < value_->size()) items.push_back(item(items.size()));
  return items;
}

std::vector<std::string> Field::texts(size_t most) const {
  std::vector<std::string> texts;
  for (const Field& item : items(most)) texts.push_back(item.text());
  return texts;
}

double Field::number() const {
  if (is_number()) return value_->get<double>();
  const bool non_finite = is_text() && non_finite_length(text()) != 0;
  if (non_finite) refuse("be a finite number");
  refuse("be a number", ROPEKIT_INVALID_TYPE);
}

double Field::positive() const {
  if (number() <= 0) refuse("be positive");
  return number();
}

int64_t Field::integer(int64_t least, int64_t most) const {
  if (!is_number() || number() != std::floor(number())) {
    refuse("be a whole number", ROPEKIT_INVALID_TYPE);
  }
  if (number() < static_cast<double>(least) || number() > static_cast<double>(most)) {
    refuse("be in [" + std::to_string(least) + ", " + std::to_string(most) + "]");
  }
  return static_cast<int64_t>(number());
}

bool Field::boolean() const {
  if (!is_boolean()) refuse("be true or false", ROPEKIT_INVALID_TYPE);
  return value_->get<bool>();
}

const std::string& Field::text() const {
  if (!is_text()) refuse("be a string", ROPEKIT_INVALID_TYPE);
  return value_->get_ref<const std::string&>();
}

int32_t Field::choice(std::span<const std::string_view> names) const {
  const auto found = std::find(names.begin(), names.end(), text());
  if (found == names.end()) refuse("be one of " + listed(names));
  return static_cast<int32_t>(found - names.begin());
}

void Field::refuse(std::string_view rule, ropekit_status status) const {
  if (!value_) core::fail(ROPEKIT_INVALID_VALUE, path_, " is missing");
  core::fail(status, path_, " must ", rule, ", but got ", shown());
}

}  // namespace ropekit::frequencies
