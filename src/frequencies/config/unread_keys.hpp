// The keys of a config that speak of RoPE, and that the reader does not use. Any of them could
// change the RoPE in the code that the model was trained with, so few may be passed over.
#pragma once

#include <string>
#include <vector>

#include "frequencies/config/model.hpp"

namespace ropekit::frequencies {

// Refuses each such key that could matter and that no override settles. Returns the paths of the
// others.
std::vector<std::string> check_unread_keys(const Model& model, const Field& overrides);

}  // namespace ropekit::frequencies
