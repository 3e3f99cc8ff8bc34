// What a call must leave in memory, and what it must report.
#pragma once

#include <string>
#include <vector>

#include "engine/case.hpp"

namespace ropekit::test {

// A result before its last rounding. With no error, the stored bits are fixed.
struct Estimate {
  double value = 0;
  double error = 0;
};

inline constexpr Estimate kUnspecified{0, kInfinity};

struct Outcome {
  ropekit_status status = ROPEKIT_OK;
  std::string message;
  bool recorded = false;  // by a kernel that ran, and not refused on the host
};

class Expectation {
 public:
  explicit Expectation(const Case& test) : test_(test), untouched_(test.memory) {}

  void holds(const ropekit_tensor& tensor, const Index& index, Estimate estimate) {
    elements_.push_back({offset_of(tensor, index), tensor.dtype, estimate});
  }
  void copies(const ropekit_tensor& from, const ropekit_tensor& to, const Index& index);
  // Takes back all that `holds` said of the bytes that the tensor spans. Its strides are positive.
  void forget(const ropekit_tensor& tensor);
  void may_report(ropekit_status status, std::string words) {
    faults_.push_back({status, std::move(words)});
  }

  [[nodiscard]] bool is_success() const { return faults_.empty(); }

  // Empty if the call did all that was expected and nothing else.
  [[nodiscard]] std::string complaint(const Outcome& outcome, Memory after) const;

 private:
  struct Element {
    int64_t offset;
    int32_t dtype;
    Estimate estimate;
  };

  [[nodiscard]] bool is_expected(const Outcome& outcome) const;
  [[nodiscard]] std::string locate(int64_t offset) const;

  const Case& test_;
  Memory untouched_;  // with the exact copies made
  std::vector<Element> elements_;
  std::vector<Outcome> faults_;
};

// From the definition of the operation, in float64.
Expectation expect(const Case& test);

}  // namespace ropekit::test
