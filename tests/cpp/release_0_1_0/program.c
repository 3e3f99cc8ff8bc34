/* A program compiled against the headers of release 0.1.0, which lie beside it, and run on today's
 * library. Each struct ends at an unreadable page, so the library must keep to its struct_size. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ropekit/ropekit.h"

static void expect(int holds, const char* what) {
  if (holds) return;
  (void)fprintf(stderr, "%s failed: %s\n", what, ropekit_last_error());
  exit(1);
}

/* A zeroed struct, with its struct_size set. */
static void* guarded(size_t size) {
  const size_t page = (size_t)sysconf(_SC_PAGESIZE);
  char* pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  expect(mprotect(pages + page, page, PROT_NONE) == 0, "mapping");
  return memcpy(pages + page - size, &size, sizeof size);
}

static ropekit_tensor floats(const float* data, int32_t ndim) {
  static const int64_t shape[4] = {1, 1, 1, 4};
  return ropekit_dense(data, ROPEKIT_FLOAT32, ndim, shape + 4 - ndim);
}

static void expect_values(const float* found, const float* wanted, const char* what) {
  for (int i = 0; i < 4; ++i) expect(fabsf(found[i] - wanted[i]) < 4e-6F, what);
}

int main(void) {
  static const float input[4] = {1, 2, 3, 4};
  static const float at_position_one[4] = {-1.984111F, 1.959901F, 2.462378F, 4.019800F};
  static const int64_t slot = 0;
  static const int64_t one = 1;
  /* The norm halves these, and its weight then makes them `input`. */
  float q[4] = {2, 2, 2, 2};
  float k[4] = {2, 2, 2, 2};
  float cache[4] = {0};

  ropekit_scaling* scaling = guarded(sizeof *scaling);
  scaling->rope_type = ROPEKIT_SCALING_LINEAR;
  scaling->factor = 2;
  ropekit_rope_settings* settings = guarded(sizeof *settings);
  settings->head_dim = 4;
  settings->scaling = scaling;
  ropekit_rope* rope = NULL;
  expect(ropekit_rope_create(settings, &rope) == ROPEKIT_OK, "create");
  ropekit_rope_description* description = guarded(sizeof *description);
  expect(ropekit_rope_describe(rope, description) == ROPEKIT_OK, "describe");
  expect(description->head_dim == 4 && description->softmax_factor == 1, "the description");

  ropekit_norm* norm = guarded(sizeof *norm);
  norm->q_weight = norm->k_weight = floats(input, 1);
  ropekit_store* store = guarded(sizeof *store);
  store->k_cache = floats(cache, 4);
  store->slots = ropekit_dense(&slot, ROPEKIT_INT64, 1, &one);
  store->k_scale = 1;
  ropekit_call* call = guarded(sizeof *call);
  call->q = floats(q, 3);
  call->k = floats(k, 3);
  call->offset = 2;
  call->norm = norm;
  call->store = store;
  expect(ropekit_rope_apply(rope, call) == ROPEKIT_OK, "apply");
  expect_values(q, at_position_one, "q");
  expect_values(cache, at_position_one, "the cached key");

  ropekit_shift* shift = guarded(sizeof *shift);
  shift->k_cache = store->k_cache;
  shift->slots = store->slots;
  shift->delta = -2;
  expect(ropekit_rope_shift(rope, shift) == ROPEKIT_OK, "shift");
  expect_values(cache, input, "the shifted key");

  ropekit_info* info = guarded(sizeof *info);
  expect(ropekit_get_info(info) == ROPEKIT_OK && info->num_threads > 0, "info");
  ropekit_rope_destroy(rope);
  return 0;
}
