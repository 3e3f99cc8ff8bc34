// A graph's loop over one row, compiled once for each instruction set.
#pragma once

#include "ropekit/elementwise/abi.h"
#include "ropekit/elementwise/program.hpp"

// Whatever flags the user's file has, the loop is vectorised and no product is contracted into an
// FMA. clang needs no help: by default it only contracts within one expression.
#if defined(__clang__)
#define ROPEKIT_DETAIL_ROW __attribute__((flatten))
#else
#define ROPEKIT_DETAIL_ROW \
  __attribute__((flatten, optimize("tree-vectorize", "vect-cost-model=dynamic", "fp-contract=off")))
#endif

namespace ropekit::elementwise::detail {

#ifdef __clang__
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wpass-failed"  // an operation need not be vectorisable
#endif

template <class Program>
__attribute__((always_inline)) inline void run_row(char* const* operands, int64_t count,
                                                   const void* scalars) {
  // Local copies, which no store can change.
  const auto given = *static_cast<const typename Program::ScalarValues*>(scalars);
  char* data[Program::kOperands];
  memcpy(data, operands, sizeof data);
  // The library has checked that an output is either exactly an input or apart from it.
#ifdef __clang__
#pragma clang loop vectorize(assume_safety)
#else
#pragma GCC ivdep
#endif
  for (int64_t i = 0; i < count; ++i) Program::run_element(data, i, given);
}

template <class Program>
ROPEKIT_DETAIL_ROW void baseline_row(char* const* data, int64_t count, const void* scalars) {
  run_row<Program>(data, count, scalars);
}

#ifdef __x86_64__
template <class Program>
ROPEKIT_DETAIL_ROW __attribute__((target("avx2"))) void avx2_row(char* const* data, int64_t count,
                                                                 const void* scalars) {
  run_row<Program>(data, count, scalars);
}

template <class Program>
ROPEKIT_DETAIL_ROW __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl"))) void avx512_row(
    char* const* data, int64_t count, const void* scalars) {
  run_row<Program>(data, count, scalars);
}
#endif

#ifdef __clang__
#pragma clang diagnostic pop
#endif

template <class Program>
void set_rows(ropekit_detail_graph& graph) {
  graph.baseline = graph.avx2 = graph.avx512 = baseline_row<Program>;
#ifdef __x86_64__
  graph.avx2 = avx2_row<Program>;
  graph.avx512 = avx512_row<Program>;
#endif
}

}  // namespace ropekit::elementwise::detail

#undef ROPEKIT_DETAIL_ROW
