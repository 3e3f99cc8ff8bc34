/* ropekit's C ABI: rotary position embedding on the CPU and on NVIDIA GPUs.
 *
 * Zero a struct, set its struct_size to its sizeof, and fill in what you need: a zero field means
 * "not given". Every function is thread-safe. A call that is refused changes no memory, and
 * ropekit_last_error() then says why. A GPU call runs on the caller's stream, in one launch unless
 * its description says otherwise, and can be captured in a CUDA graph. After ropekit_preload it
 * never waits for the GPU. */
#ifndef ROPEKIT_ROPEKIT_H
#define ROPEKIT_ROPEKIT_H

#include <stddef.h>
#include <stdint.h>

#include "ropekit/device/frequencies.h"

#define ROPEKIT_VERSION "0.2.0"

#if defined(__GNUC__)
#define ROPEKIT_API __attribute__((visibility("default")))
#else
#define ROPEKIT_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors ---------------------------------------------------------------------------------- */

typedef enum ropekit_status {
  ROPEKIT_OK = 0,
  ROPEKIT_INVALID_VALUE = 1,
  ROPEKIT_INVALID_TYPE = 2,
  ROPEKIT_OUT_OF_RANGE = 3, /* a position or a slot */
  ROPEKIT_DEVICE_ERROR = 4, /* CUDA failed, or is not part of this build */
  ROPEKIT_FILE_ERROR = 5,
  ROPEKIT_OUT_OF_MEMORY = 6,
  ROPEKIT_INTERNAL_ERROR = 7,
  ROPEKIT_EARLIER_FAULT = 8, /* an earlier call on this GPU met a bad index; see ropekit_check */
  ROPEKIT_NOT_FUSED = 9      /* a valid projection, which must run as two steps */
} ropekit_status;

/* The message of this thread's last failure. It stays valid until the thread's next failure. */
ROPEKIT_API const char* ropekit_last_error(void);

/* ---- Tensors --------------------------------------------------------------------------------- */

enum ropekit_dtype {
  ROPEKIT_NO_DTYPE = 0, /* marks a tensor that is not given */
  ROPEKIT_FLOAT32 = 1,
  ROPEKIT_FLOAT16 = 2,
  ROPEKIT_BFLOAT16 = 3,
  ROPEKIT_FLOAT64 = 4,
  ROPEKIT_INT32 = 5,
  ROPEKIT_INT64 = 6,
  ROPEKIT_FLOAT8_E4M3 = 7, /* the "fn" variant: no infinities, largest value 448 */
  ROPEKIT_FLOAT8_E5M2 = 8,
  ROPEKIT_INT16 = 9,
  ROPEKIT_COMPLEX32 = 10,
  ROPEKIT_COMPLEX64 = 11
};

enum ropekit_device_type { ROPEKIT_CPU = 0, ROPEKIT_CUDA = 1 };

typedef struct ropekit_device {
  int32_t type; /* enum ropekit_device_type */
  int32_t index;
} ropekit_device;

#define ROPEKIT_MAX_DIMS 8

/* A view of the caller's memory. Strides count elements, and may be negative. */
typedef struct ropekit_tensor {
  void* data;
  int32_t dtype; /* enum ropekit_dtype */
  int32_t ndim;
  ropekit_device device;
  int64_t shape[ROPEKIT_MAX_DIMS];
  int64_t strides[ROPEKIT_MAX_DIMS];
} ropekit_tensor;

/* A row-major view of CPU memory. For GPU memory, set the result's device. */
ROPEKIT_API ropekit_tensor ropekit_dense(const void* data, int32_t dtype, int32_t ndim,
                                         const int64_t* shape);

/* ---- One call -------------------------------------------------------------------------------- */

enum ropekit_layout {
  ROPEKIT_NO_LAYOUT = 0, /* ROPEKIT_THD for 3-D data; 4-D data must name its layout */
  ROPEKIT_BSHD = 1,
  ROPEKIT_SBHD = 2,
  ROPEKIT_BHSD = 3,
  ROPEKIT_THD = 4,
  /* The last dimension holds all heads. The head size is the rope's, or v_cache's for v. Tables
   * know no head size, so with them the window must be the whole dimension. */
  ROPEKIT_BSD = 5,
  ROPEKIT_HTD = 6
};

enum ropekit_call_flags {
  /* Apply the transposed map, which is the backward pass. */
  ROPEKIT_ADJOINT = 1,
  /* The tensors' token count is only an upper bound: tokens past the end of cu_seqlens are neither
   * read nor written. Without this flag they are padding, and pass through. */
  ROPEKIT_TOKENS_END_AT_CU_SEQLENS = 2,
  /* Check the description of the call and stop. No tensor's memory is read or written. */
  ROPEKIT_VALIDATE_ONLY = 4
};

/* The caller's thread pool. `run` calls task(work, i) once for each i in [0, count), on any threads
 * and in any order, and returns when all have finished. */
typedef struct ropekit_parallel_for {
  void (*run)(void* pool, int64_t count, void (*task)(void* work, int64_t i), void* work);
  void* pool;
} ropekit_parallel_for;

/* The values that one norm spans. */
enum ropekit_norm_over {
  /* Each head for a weight of [head_size], and all heads for one of [heads * head_size]. A weight
   * of [heads, head_size] is refused, since models mean either by it. */
  ROPEKIT_OVER_DEFAULT = 0,
  ROPEKIT_OVER_HEAD = 1,
  ROPEKIT_OVER_HEADS = 2,
  /* Each head's channels outside the window, as in latent attention. The weight has only those. */
  ROPEKIT_OVER_UNROTATED = 3
};

enum ropekit_norm_kind {
  ROPEKIT_RMS_NORM = 0,
  ROPEKIT_LAYER_NORM = 1 /* subtracts the mean first */
};

enum ropekit_norm_flags {
  ROPEKIT_NORM_AFTER = 1,            /* the norm follows the rotation */
  ROPEKIT_NORM_Q_WITHOUT_WEIGHT = 2, /* in place of q_weight: a weight of 1 */
  ROPEKIT_NORM_K_WITHOUT_WEIGHT = 4,
  /* Nothing is rounded on the way to the result, unless these ask for the data's type where a
   * model's own code has it: between the normalised value and its weight, and between the norm and
   * the rotation. ROPEKIT_ROUND_EAGER needs the second. */
  ROPEKIT_NORM_ROUND_BEFORE_WEIGHT = 8,
  ROPEKIT_NORM_ROUND_BETWEEN = 16
};

/* A norm, by default before the rotation: normalised * (weight + weight_offset) + bias. A weight
 * has the shape [head_size], [heads * head_size] or [heads, head_size]. */
typedef struct ropekit_norm {
  size_t struct_size;
  ropekit_tensor q_weight; /* not given: only k is normalised */
  ropekit_tensor k_weight; /* given exactly when k is */
  double eps;
  double weight_offset;
  int32_t over;          /* enum ropekit_norm_over */
  int32_t kind;          /* enum ropekit_norm_kind */
  ropekit_tensor q_bias; /* each is optional, and shaped like its weight */
  ropekit_tensor k_bias;
  uint64_t flags; /* enum ropekit_norm_flags */
} ropekit_norm;

/* Also writes the rotated k, and v, to row slot % page_size of page slot / page_size. */
typedef struct ropekit_store {
  size_t struct_size;
  ropekit_tensor k_cache; /* [pages, page_size, heads, head_size]; any float type, or FP8 */
  ropekit_tensor slots;   /* one per token; a negative slot marks padding */
  ropekit_tensor v;       /* optional, in the layout of k */
  ropekit_tensor v_cache;
  double k_scale; /* the cache holds value / scale; give 1 for none, since 0 is refused */
  double v_scale;
  /* In place of those numbers: tensors on the data's device, with one value or one for each head.
   */
  ropekit_tensor k_scales;
  ropekit_tensor v_scales;
} ropekit_store;

/* The data of a call, and the position of each token. */
typedef struct ropekit_call {
  size_t struct_size;
  ropekit_tensor q;
  ropekit_tensor k;     /* optional */
  ropekit_tensor q_out; /* of any float type, or FP8; not given: in place */
  ropekit_tensor k_out;
  int32_t layout; /* enum ropekit_layout */
  uint32_t flags; /* enum ropekit_call_flags */
  /* A token's position is `positions`, or else its index in its sequence, plus both offsets. */
  ropekit_tensor positions;
  ropekit_tensor offsets; /* one per token beside positions, else one per sequence */
  int64_t offset;
  ropekit_tensor cu_seqlens; /* [batch + 1] boundaries that cut THD or HTD data into sequences */
  /* Chooses the frequencies of dynamic NTK and LongRoPE. A position is an error if a length of
   * position + 1 would choose those of a longer context. */
  int64_t seq_len;
  const ropekit_norm* norm;
  const ropekit_store* store;
  void* stream;                      /* a cudaStream_t; ignored on the CPU */
  ropekit_parallel_for parallel_for; /* replaces OpenMP; ignored on a GPU */
  /* q_out and k_out hold value / scale. As in ropekit_store, each scale is a number or a tensor. */
  double q_out_scale;
  double k_out_scale;
  ropekit_tensor q_out_scales;
  ropekit_tensor k_out_scales;
} ropekit_call;

/* ---- The window: which channels turn, and with which partner --------------------------------- */

enum ropekit_pairing {
  ROPEKIT_HALF = 0,               /* (j, j + r/2) */
  ROPEKIT_INTERLEAVED = 1,        /* (2j, 2j + 1) */
  ROPEKIT_INTERLEAVED_TO_HALF = 2 /* reads interleaved and writes half; out of place only */
};

/* The rotary_dim of a layer without RoPE. The call is then only its norm and its outputs. */
enum ropekit_rotary_dim { ROPEKIT_NO_ROTATION = -1 };

typedef struct ropekit_window {
  int32_t pairing;       /* enum ropekit_pairing */
  int32_t blocks;        /* pairs form inside each of this many equal blocks; 1 if not given */
  int64_t rotary_dim;    /* the width r; the head size if not given */
  int64_t rotary_offset; /* the first channel; a negative one counts from the head's end */
} ropekit_window;

/* ---- Rotating with the caller's tables ------------------------------------------------------- */

enum ropekit_rounding {
  ROPEKIT_ROUND_ONCE = 0,
  ROPEKIT_ROUND_EAGER = 1 /* the bits of PyTorch's x * cos + rotate_half(x) * sin */
};

/* Either cos and sin, or angles in radians: [rows, w], [batch or 1, rows, w] or [batch or 1, rows,
 * heads, w], where w is r/2 (one value per pair) or r (one per output channel). rotary_dim is
 * required unless w is the head size. With ROPEKIT_NO_ROTATION, no table is read. */
typedef struct ropekit_tables {
  size_t struct_size;
  ropekit_tensor cos;
  ropekit_tensor sin;
  ropekit_tensor angles;
  ropekit_window window;
  int32_t rounding; /* enum ropekit_rounding */
  /* Two position axes, for a window of two blocks. The first block reads cos and sin at the first
   * axis, and the second block reads these at the second. Each table is then one block wide. The
   * axes come from positions of [2, tokens...], or from grid_width: the token with index i in its
   * sequence lies at (i / grid_width, i % grid_width). */
  ropekit_tensor second_cos;
  ropekit_tensor second_sin;
  int64_t grid_width;
} ropekit_tables;

ROPEKIT_API ropekit_status ropekit_apply(const ropekit_tables* tables, const ropekit_call* call);

/* ---- Rotating without a table ---------------------------------------------------------------- */

/* One model's RoPE: its window, frequencies and axes. It is immutable, and tied to no device.
 * ropekit/rope.h has the functions that make and describe one. */
typedef struct ropekit_rope ropekit_rope;

ROPEKIT_API ropekit_status ropekit_rope_apply(const ropekit_rope* rope, const ropekit_call* call);

/* Fills cos and sin, [tokens..., r/2], amplitude included. positions has one or two token
 * dimensions, after one for the axes if the rope has any. */
ROPEKIT_API ropekit_status ropekit_rope_tables(const ropekit_rope* rope,
                                               const ropekit_tensor* positions, int64_t seq_len,
                                               const ropekit_tensor* cos, const ropekit_tensor* sin,
                                               void* stream);

/* The frequencies that a call with this seq_len uses, for the functions of ropekit/device.hpp. */
ROPEKIT_API ropekit_status ropekit_rope_device_frequencies(const ropekit_rope* rope,
                                                           int64_t seq_len,
                                                           ropekit_device_frequencies* frequencies);

/* Moves the cached keys in `slots` by delta + deltas[i] positions on every axis, in place. A slot
 * that is named several times moves once, and two different deltas for it are an error. On a GPU, a
 * first launch finds the repeats. */
typedef struct ropekit_shift {
  size_t struct_size;
  ropekit_tensor k_cache; /* [pages, page_size, heads, head_size]; any float type, or FP8 */
  ropekit_tensor slots;   /* 1-D or 2-D; negative ones are skipped */
  ropekit_tensor deltas;  /* optional, shaped like slots */
  int64_t delta;
  int64_t seq_len;
  void* stream;
  ropekit_parallel_for parallel_for;
  /* Optional, on the cache's device and aligned to 16 bytes. Without it, a call on a GPU takes one
   * from cudaMallocAsync. */
  void* workspace;
  size_t workspace_bytes;
} ropekit_shift;

ROPEKIT_API ropekit_status ropekit_rope_shift(const ropekit_rope* rope, const ropekit_shift* shift);

/* The size of that workspace: at most 36 bytes for each slot, and 0 on the CPU. */
ROPEKIT_API ropekit_status ropekit_rope_shift_workspace(const ropekit_shift* shift, size_t* bytes);

/* ---- The QKV projection, with the rest in its epilogue --------------------------------------- */

typedef struct ropekit_projection {
  size_t struct_size;
  ropekit_tensor x; /* [tokens, hidden] or [batch, sequence, hidden] */
  /* [(q_heads + 2 * k_heads) * head_dim, hidden], in the order q, k, v. It has the type of x, as
   * does the optional bias, with a value for each of those rows. */
  ropekit_tensor weight;
  ropekit_tensor bias;
  int64_t q_heads;
  int64_t k_heads;
  ropekit_tensor v_out;
} ropekit_projection;

/* Computes x * weight^T + bias and does to it what ropekit_rope_apply would, in one kernel. `call`
 * has no q, k or layout. Its q_out and k_out, and v_out, are [tokens..., heads, head_dim]. With a
 * store, which has a v_cache and no v, k and v go only to the caches.
 *
 * Where there is no such kernel, or it would be slower, the call does nothing and returns
 * ROPEKIT_NOT_FUSED, and ropekit_last_error() says why. Run your own matrix product and
 * ropekit_rope_apply then. ROPEKIT_VALIDATE_ONLY only asks, and needs no results. */
ROPEKIT_API ropekit_status ropekit_rope_project(const ropekit_rope* rope,
                                                const ropekit_projection* projection,
                                                const ropekit_call* call);

/* ---- The backward pass of a call with a norm ------------------------------------------------- */

typedef struct ropekit_gradients {
  size_t struct_size;
  ropekit_tensor q_out_grad; /* read: the gradients of the forward call's results */
  ropekit_tensor k_out_grad;
  ropekit_tensor q_grad; /* written */
  ropekit_tensor k_grad;
  ropekit_tensor q_weight_grad; /* written; each is optional */
  ropekit_tensor k_weight_grad;
  void* workspace; /* on the tensors' device, aligned to 16 bytes */
  size_t workspace_bytes;
  ropekit_tensor q_bias_grad; /* written; each is optional */
  ropekit_tensor k_bias_grad;
} ropekit_gradients;

/* `call` describes the forward call: its q and k are the inputs that the norm saw, and its outputs
 * are ignored. Give either a rope or tables, and null for the other. The weights' gradients are
 * summed in a fixed order, by a second launch on a GPU. */
ROPEKIT_API ropekit_status ropekit_norm_backward(const ropekit_rope* rope,
                                                 const ropekit_tables* tables,
                                                 const ropekit_call* call,
                                                 const ropekit_gradients* gradients);

/* The workspace that ropekit_norm_backward needs for this call and its norm. It is bounded,
 * whatever the token count. */
ROPEKIT_API ropekit_status ropekit_norm_backward_workspace(const ropekit_call* call, size_t* bytes);

/* ---- The process ----------------------------------------------------------------------------- */

/* A GPU kernel that meets a bad position, slot or boundary records it and carries on. The first
 * call on that device to see the record, unless its stream is being captured, clears it, does
 * nothing else and returns ROPEKIT_EARLIER_FAULT. A graph's replay makes no call, so follow it with
 * ropekit_check, which returns the fault's own status and clears the record without waiting.
 * ropekit_synchronize first waits for the device's current context. A negative index stands for
 * every device that ropekit has used. */
ROPEKIT_API ropekit_status ropekit_check(int32_t cuda_index);
ROPEKIT_API ropekit_status ropekit_synchronize(int32_t cuda_index);

/* CUDA loads a kernel at its first launch, and may then wait for the kernels that are running. This
 * loads all the rotation's kernels now, into the device's current context. A negative index stands
 * for the current device. */
ROPEKIT_API ropekit_status ropekit_preload(int32_t cuda_index);

/* The most OpenMP threads that a large CPU call uses. 0 restores OpenMP's own choice. */
ROPEKIT_API ropekit_status ropekit_set_num_threads(int32_t count);

typedef struct ropekit_info {
  size_t struct_size;
  const char* version;
  const char* cpu_isa;            /* the instruction set in use */
  const char* cpu_isas;           /* those compiled, separated by spaces */
  const char* cuda_architectures; /* those compiled, separated by spaces; empty without CUDA */
  int32_t cuda_devices;
  int32_t num_threads;
  const char* cutlass_version; /* empty in a build without the projection's kernels */
} ropekit_info;

ROPEKIT_API ropekit_status ropekit_get_info(ropekit_info* info);

#ifdef __cplusplus
}
#endif

#include "ropekit/rope.h"

#endif
