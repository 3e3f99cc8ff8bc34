// The three places where a Case can run.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "engine/expectation.hpp"

namespace ropekit::test {

class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] virtual ropekit_device device() const = 0;
  // The seed makes the back end's own choices, such as the order of its threads.
  virtual Outcome run(Arguments arguments, Memory& memory, uint64_t seed) = 0;
};

// Runs the case, and returns what is wrong with its results, if anything.
inline std::string complaint_about(const Case& test, Backend& backend, uint64_t seed = 0) {
  Memory memory = test.memory;
  const Outcome outcome = backend.run(test.arguments, memory, seed);
  return expect(test).complaint(outcome, std::move(memory));
}

// How often each family of kernels ran, in all and with each feature that a plan adds.
using PlanCounts = std::map<std::string, int64_t>;

std::unique_ptr<Backend> cpu_backend();
std::unique_ptr<Backend> host_runner_backend(PlanCounts* counts = nullptr);
std::unique_ptr<Backend> gpu_backend();  // on a stream of its own; null without a GPU

}  // namespace ropekit::test
