// The C function that reads a model's config.
#include "api/boundary.hpp"
#include "frequencies/rope.hpp"

#if ROPEKIT_HAS_CONFIG_READER
#include "frequencies/config/reader.hpp"
#else
namespace ropekit::frequencies {
static Settings read_settings(const ropekit_config& /*config*/) {
  core::fail(ROPEKIT_INVALID_VALUE,
             "this build of ropekit has no config reader: build it again with nlohmann/json");
}
}  // namespace ropekit::frequencies
#endif

ropekit_status ropekit_rope_from_config(const ropekit_config* config, ropekit_rope** rope) {
  namespace api = ropekit::api;
  return api::guarded([&] {
    ropekit_rope*& result = api::pointee(rope, "rope");
    result =
        new ropekit_rope(ropekit::frequencies::read_settings(api::read_struct(config, "config")));
  });
}
