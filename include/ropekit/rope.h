/* Making and describing a ropekit_rope. This is part of ropekit/ropekit.h. */
#ifndef ROPEKIT_ROPE_H
#define ROPEKIT_ROPE_H

#include "ropekit/ropekit.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- From settings --------------------------------------------------------------------------- */

enum ropekit_scaling_type {
  ROPEKIT_SCALING_DEFAULT = 0, /* no scaling */
  ROPEKIT_SCALING_LINEAR = 1,
  ROPEKIT_SCALING_DYNAMIC = 2,
  ROPEKIT_SCALING_YARN = 3,
  ROPEKIT_SCALING_LLAMA3 = 4,
  ROPEKIT_SCALING_LONGROPE = 5,
  ROPEKIT_SCALING_PROPORTIONAL = 6
};

/* The fields are transformers' keys, and docs/models.md has the formulas. A field that rope_type
 * does not use must be zero, except for the two lengths. */
typedef struct ropekit_scaling {
  size_t struct_size;
  int32_t rope_type;   /* enum ropekit_scaling_type */
  int32_t no_truncate; /* YaRN: 1 stands for "truncate": false */
  double factor;
  int64_t original_max_position_embeddings;
  int64_t max_position_embeddings;
  double attention_factor; /* YaRN and LongRoPE: replaces the computed amplitude */
  double alpha;            /* dynamic */
  double beta_fast;        /* YaRN */
  double beta_slow;
  double mscale;
  double mscale_all_dim;
  double low_freq_factor; /* Llama 3 */
  double high_freq_factor;
  const double* short_factor; /* LongRoPE: one value per pair in each */
  const double* long_factor;
  size_t factor_count;
  double short_mscale;
  double long_mscale;
  double partial_rotary_factor; /* proportional */
} ropekit_scaling;

typedef struct ropekit_rope_settings {
  size_t struct_size;
  int64_t head_dim;
  ropekit_window window;
  double theta;           /* pair i turns by theta^(-2i/r) per position; 10000 if not given */
  const double* inv_freq; /* in place of theta and scaling: one frequency per pair */
  size_t inv_freq_count;
  const int32_t* axes; /* for each pair, the position axis that drives it */
  size_t axes_count;
  const ropekit_scaling* scaling;
  /* In place of axes: each axis takes a run of this many channels, and the frequencies restart in
   * every run. head_dim is their sum if not given. */
  const int64_t* axial_widths;
  size_t axial_widths_count;
  double attention_factor; /* beside inv_freq: the amplitude on cos and sin; 1 if not given */
} ropekit_rope_settings;

/* Copies all that the settings point to. */
ROPEKIT_API ropekit_status ropekit_rope_create(const ropekit_rope_settings* settings,
                                               ropekit_rope** rope);

/* Null is allowed. GPU work that is queued or captured does not need the rope any more. */
ROPEKIT_API void ropekit_rope_destroy(ropekit_rope* rope);

/* ---- From a model's config.json -------------------------------------------------------------- */

typedef struct ropekit_config {
  size_t struct_size;
  const char* path; /* the file, or the folder that holds config.json */
  const char* text; /* in place of path: text_size bytes of JSON */
  size_t text_size;
  const char* layer_type; /* such as "sliding_attention"; required where layer types differ */
  /* A JSON object of settings that replace the config's, such as {"pairing": "half"}. Its keys are
   * head_dim, theta, scaling, inv_freq, attention_factor, axes, pairing, rotary_dim, rotary_offset
   * and blocks. */
  const char* overrides;
} ropekit_config;

ROPEKIT_API ropekit_status ropekit_rope_from_config(const ropekit_config* config,
                                                    ropekit_rope** rope);

/* ---- Describing ------------------------------------------------------------------------------ */

typedef struct ropekit_rope_description {
  size_t struct_size;
  int64_t head_dim;
  ropekit_window window;   /* with its defaults filled in; it keeps ROPEKIT_NO_ROTATION */
  const int32_t* axes;     /* one per pair, or null; valid as long as the rope */
  int32_t axis_count;      /* the highest axis plus one; 0 without axes */
  int32_t needs_seq_len;   /* 1 where the frequencies depend on the sequence's length */
  double attention_factor; /* the amplitude on cos and sin, at short context; ropekit applies it */
  double softmax_factor;   /* what the caller multiplies its softmax scale by */
} ropekit_rope_description;

ROPEKIT_API ropekit_status ropekit_rope_describe(const ropekit_rope* rope,
                                                 ropekit_rope_description* description);

/* Writes each pair's radians per position. `count` must be rotary_dim / 2. A seq_len of 0 stands
 * for short context. */
ROPEKIT_API ropekit_status ropekit_rope_frequencies(const ropekit_rope* rope, int64_t seq_len,
                                                    double* frequencies, size_t count);

#ifdef __cplusplus
}
#endif

#endif
