/* Making and describing a ropekit_rope. This is part of ropekit/ropekit.h. */
#ifndef ROPEKIT_ROPE_H
#define ROPEKIT_ROPE_H

#include "ropekit/ropekit.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ropekit_rope_settings {
  size_t struct_size;
  int64_t head_dim;
  ropekit_window window;
  double theta;           /* pair i turns by theta^(-2i/r) radians per position */
  const double* inv_freq; /* or: one frequency per pair */
  size_t inv_freq_count;
  const int32_t* axes; /* for each pair, the position axis that drives it */
  size_t axes_count;
} ropekit_rope_settings;

ROPEKIT_API ropekit_status ropekit_rope_create(const ropekit_rope_settings* settings,
                                               ropekit_rope** rope);
ROPEKIT_API void ropekit_rope_destroy(ropekit_rope* rope);

#ifdef __cplusplus
}
#endif

#endif
