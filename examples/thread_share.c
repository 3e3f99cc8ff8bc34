/* Rotates one tensor from an engine's own threads. As in ggml, each thread runs the same function,
 * and knows only its index and the thread count. */
#include <math.h>
#include <pthread.h>
#include <stdio.h>

#include "ropekit/ropekit.h"

enum { kThreads = 5, kMaxTokens = 203, kHeads = 8, kHeadSize = 128, kPairs = kHeadSize / 2 };

/* Narrows a view to thread `index`'s part of dimension `dim`. The part may be empty. */
static void take_share(ropekit_tensor* view, int dim, int64_t element_bytes, int index, int count) {
  const int64_t begin = view->shape[dim] * index / count;
  const int64_t end = view->shape[dim] * (index + 1) / count;
  view->data = (char*)view->data + begin * view->strides[dim] * element_bytes;
  view->shape[dim] = end - begin;
}

static void run_on_this_thread(void* pool, int64_t count, void (*task)(void*, int64_t),
                               void* work) {
  (void)pool;
  for (int64_t i = 0; i < count; ++i) task(work, i);
}

/* x is float32 [tokens, heads, head_size], and positions is int32 [tokens]. */
static ropekit_status rotate_share(const ropekit_rope* rope, ropekit_tensor x,
                                   ropekit_tensor positions, int index, int count) {
  /* Sharing out tokens computes each angle once. Decode has too few, and shares out the heads. */
  if (x.shape[0] >= count) {
    take_share(&x, 0, sizeof(float), index, count);
    take_share(&positions, 0, sizeof(int32_t), index, count);
  } else {
    take_share(&x, 1, sizeof(float), index, count);
  }
  /* Without parallel_for, a large share would start OpenMP threads of its own. */
  const ropekit_call call = {.struct_size = sizeof call,
                             .q = x,
                             .layout = ROPEKIT_THD,
                             .positions = positions,
                             .parallel_for = {.run = run_on_this_thread}};
  return ropekit_rope_apply(rope, &call);
}

/* ---- A stand-in for the engine, and a check of the result ---- */

static float data[kMaxTokens][kHeads][kHeadSize];
static int32_t token_positions[kMaxTokens];

typedef struct worker {
  pthread_t thread;
  const ropekit_rope* rope;
  int64_t tokens;
  int index;
} worker;

static void* work(void* argument) {
  const worker* self = argument;
  const int64_t shape[] = {self->tokens, kHeads, kHeadSize};
  const ropekit_tensor x = ropekit_dense(data, ROPEKIT_FLOAT32, 3, shape);
  const ropekit_tensor positions = ropekit_dense(token_positions, ROPEKIT_INT32, 1, shape);
  if (rotate_share(self->rope, x, positions, self->index, kThreads) != ROPEKIT_OK) {
    puts(ropekit_last_error()); /* each thread has its own message */
  }
  return NULL;
}

static double largest_error(const ropekit_rope* rope, int tokens) {
  for (int token = 0; token < tokens; ++token) {
    token_positions[token] = 100 + 3 * token;
    for (int head = 0; head < kHeads; ++head) {
      for (int j = 0; j < kHeadSize; ++j) data[token][head][j] = j < kPairs ? 1.0F : 0.0F;
    }
  }

  worker workers[kThreads];
  int started = 0;
  for (; started < kThreads; ++started) {
    workers[started] = (worker){.rope = rope, .tokens = tokens, .index = started};
    if (pthread_create(&workers[started].thread, NULL, work, &workers[started]) != 0) break;
  }
  for (int i = 0; i < started; ++i) pthread_join(workers[i].thread, NULL);

  /* Each pair was (1, 0), and must now be (cos, sin). */
  double largest = 0;
  for (int token = 0; token < tokens; ++token) {
    for (int j = 0; j < kPairs; ++j) {
      const double angle = token_positions[token] * pow(10000, -(double)j / kPairs);
      for (int head = 0; head < kHeads; ++head) {
        const float* pair = &data[token][head][j];
        largest = fmax(largest, hypot(pair[0] - cos(angle), pair[kPairs] - sin(angle)));
      }
    }
  }
  return largest;
}

int main(void) {
  const ropekit_rope_settings settings = {.struct_size = sizeof settings, .head_dim = kHeadSize};
  ropekit_rope* rope = NULL;
  if (ropekit_rope_create(&settings, &rope) != ROPEKIT_OK) {
    puts(ropekit_last_error());
    return 1;
  }
  const double prefill = largest_error(rope, kMaxTokens);
  const double decode = largest_error(rope, 1);
  ropekit_rope_destroy(rope);
  printf("largest error on %d threads: %.1e in prefill, %.1e in decode\n", kThreads, prefill,
         decode);
  return prefill < 1e-6 && decode < 1e-6 ? 0 : 1;
}
