/* From a model's config.json to rotated q and k:  from_config [CONFIG [LAYER_TYPE]] */
#include <ropekit/ropekit.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(call) \
  if ((call) != ROPEKIT_OK) return fprintf(stderr, "%s\n", ropekit_last_error()), 1

static const char demo[] = "{\"model_type\": \"qwen3\", \"head_dim\": 128, \"rope_theta\": 1e6}";

int main(int argc, char** argv) {
  ropekit_config config = {.struct_size = sizeof config, .layer_type = argc > 2 ? argv[2] : NULL};
  if (argc > 1) config.path = argv[1];
  if (argc < 2) config.text = demo, config.text_size = sizeof demo - 1;
  ropekit_rope* rope;
  CHECK(ropekit_rope_from_config(&config, &rope));
  ropekit_rope_description model = {.struct_size = sizeof model};
  CHECK(ropekit_rope_describe(rope, &model));

  /* Four tokens, at positions 100 to 103, with eight heads in q and two in k. */
  const int64_t d = model.head_dim, q_shape[] = {4, 8, d}, k_shape[] = {4, 2, d};
  float *q = malloc(sizeof *q * 4 * (8 + 2) * d), *k = q + 4 * 8 * d;
  for (int64_t i = 0; i < 4 * (8 + 2) * d; ++i) q[i] = 1;
  ropekit_call call = {.struct_size = sizeof call, .offset = 100, .seq_len = 104};
  call.q = ropekit_dense(q, ROPEKIT_FLOAT32, 3, q_shape);
  call.k = ropekit_dense(k, ROPEKIT_FLOAT32, 3, k_shape);
  CHECK(ropekit_rope_apply(rope, &call)); /* in place, since no outputs are given */

  printf("head size %d, q[0] = %f, k[0] = %f\n", (int)d, q[0], k[0]);
  free(q);
  ropekit_rope_destroy(rope);
  return 0;
}
