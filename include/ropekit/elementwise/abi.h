/* Private: what ropekit/elementwise.hpp asks of the shared library. A graph's arithmetic is
 * compiled in the user's file. All that doesn't depend on the graph (checks, broadcasting, threads,
 * the choice of instruction set and of launch) is compiled once, in the library. */
#ifndef ROPEKIT_ELEMENTWISE_ABI_H
#define ROPEKIT_ELEMENTWISE_ABI_H

#include "ropekit/ropekit.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { ROPEKIT_DETAIL_MAX_OPERANDS = 16 };

/* A loop nest over all operands, outputs first. Dimension 0 is the innermost: a row. */
typedef struct ropekit_detail_loops {
  int32_t ndim;
  int64_t shape[ROPEKIT_MAX_DIMS];
  char* data[ROPEKIT_DETAIL_MAX_OPERANDS];
  int64_t byte_strides[ROPEKIT_MAX_DIMS][ROPEKIT_DETAIL_MAX_OPERANDS];
} ropekit_detail_loops;

/* Runs `count` elements of operands that are each contiguous. */
typedef void (*ropekit_detail_row)(char* const* data, int64_t count, const void* scalars);

typedef struct ropekit_detail_graph {
  size_t struct_size;
  int32_t outputs;
  int32_t inputs;
  const int32_t* dtypes;
  const char* const* names; /* of the operands, for messages; optional */
  const void* scalars;
  ropekit_detail_row baseline;
  ropekit_detail_row avx2;
  ropekit_detail_row avx512;
  /* Launches on the current device. Returns null, or why it failed. Null itself without nvcc. */
  const char* (*launch)(const ropekit_detail_loops* loops, const void* scalars, void* stream);
} ropekit_detail_graph;

ROPEKIT_API ropekit_status ropekit_detail_run_graph(const ropekit_detail_graph* graph,
                                                    const ropekit_tensor* operands,
                                                    ropekit_device stream_device, void* stream);

#ifdef __cplusplus
}
#endif

#endif
