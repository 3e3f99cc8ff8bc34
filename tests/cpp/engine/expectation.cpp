#include "engine/expectation.hpp"

#include <iomanip>
#include <sstream>

namespace ropekit::test {
namespace {

// Rounding is monotonic, so a result within the error that is then rounded once lies between the
// rounded ends. That is far stricter than a tolerance of one unit in the last place.
bool allows(const Estimate& estimate, int32_t dtype, double found) {
  if (estimate.error == kInfinity) return true;
  if (std::isnan(estimate.value)) return std::isnan(found);
  if (estimate.error == 0) {
    const double wanted = round_to(dtype, estimate.value);
    return found == wanted && std::signbit(found) == std::signbit(wanted);
  }
  return round_to(dtype, estimate.value - estimate.error) <= found &&
         found <= round_to(dtype, estimate.value + estimate.error);
}

// Returns -1 if they are equal.
int64_t first_difference(const Memory& a, const Memory& b) {
  if (std::memcmp(a.at(0), b.at(0), a.size()) == 0) return -1;
  return std::mismatch(a.at(0), a.at(a.size()), b.at(0)).first - a.at(0);
}

}  // namespace

void Expectation::copies(const ropekit_tensor& from, const ropekit_tensor& to, const Index& index) {
  std::memcpy(untouched_.at(offset_of(to, index)), test_.memory.at(offset_of(from, index)),
              bytes_of(to.dtype));
}

void Expectation::forget(const ropekit_tensor& tensor) {
  const int64_t first = offset_of(tensor);
  const int64_t last = offset_of(tensor, nth_index(tensor, element_count(tensor) - 1));
  std::erase_if(elements_, [&](const Element& element) {
    return first <= element.offset && element.offset <= last;
  });
}

bool Expectation::is_expected(const Outcome& outcome) const {
  if (outcome.status == ROPEKIT_OK) return faults_.empty();
  return std::any_of(faults_.begin(), faults_.end(), [&](const Outcome& fault) {
    return outcome.status == fault.status &&
           outcome.message.find(fault.message) != std::string::npos;
  });
}

std::string Expectation::locate(int64_t offset) const {
  std::ostringstream text;
  text << "byte " << offset;
  if (test_.refusal != ROPEKIT_OK) return text.str();
  Arguments arguments = test_.arguments;
  for (const auto& named : arguments.tensors()) {
    const ropekit_tensor& tensor = *named.second;
    for_each_index(tensor, [&](const Index& index) {
      const int64_t within = offset - offset_of(tensor, index);
      if (within < 0 || within >= bytes_of(tensor.dtype)) return;
      text << ", in " << named.first;
      for (int dim = 0; dim < tensor.ndim; ++dim) text << '[' << index[dim] << ']';
    });
  }
  return text.str();
}

std::string Expectation::complaint(const Outcome& outcome, Memory after) const {
  std::ostringstream text;
  if (!is_expected(outcome)) {
    text << "got status " << outcome.status << " \"" << outcome.message << "\", but expected";
    if (faults_.empty()) text << " success";
    for (const Outcome& fault : faults_) {
      text << ' ' << fault.status << " \"" << fault.message << '"';
    }
    return text.str();
  }
  if (outcome.status != ROPEKIT_OK && !outcome.recorded) {
    const int64_t changed = first_difference(after, test_.memory);
    return changed < 0 ? "" : "a refused call changed " + locate(changed);
  }
  if (test_.refusal != ROPEKIT_OK) return "a kernel ran for a call that the host must refuse";

  const auto excuse = [&](int64_t offset, size_t bytes) {
    std::memcpy(after.at(offset), untouched_.at(offset), bytes);
  };
  for (const auto& [offset, dtype, estimate] : elements_) {
    const double found = load(dtype, after.at(offset));
    if (!allows(estimate, dtype, found)) {
      text << std::setprecision(17) << locate(offset) << " is " << found << ", but must round from "
           << estimate.value << " +- " << estimate.error;
      return text.str();
    }
    excuse(offset, bytes_of(dtype));
  }
  const ropekit_gradients& gradients = test_.arguments.gradients;
  excuse(reinterpret_cast<intptr_t>(gradients.workspace), gradients.workspace_bytes);
  const ropekit_shift& shift = test_.arguments.shift;
  excuse(reinterpret_cast<intptr_t>(shift.workspace), shift.workspace_bytes);
  const int64_t changed = first_difference(after, untouched_);
  return changed < 0 ? "" : locate(changed) + " must be untouched, or an exact copy, but is not";
}

}  // namespace ropekit::test
