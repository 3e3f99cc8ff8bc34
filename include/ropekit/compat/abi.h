/* Private: what the headers of ropekit/compat ask of the shared library, beside ropekit.h. */
#ifndef ROPEKIT_COMPAT_ABI_H
#define ROPEKIT_COMPAT_ABI_H

#include "ropekit/ropekit.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Makes `message` this thread's ropekit_last_error(). */
ROPEKIT_API void ropekit_detail_set_last_error(const char* message);

ROPEKIT_API const char* ropekit_detail_dtype_name(int32_t dtype);

/* Refuses a stream of one GPU for tensors that lie elsewhere. */
ROPEKIT_API ropekit_status ropekit_detail_check_stream(ropekit_device stream_device,
                                                       ropekit_device tensor_device);

/* These graphs live in the library, so that a program needs no nvcc to run them on a GPU. */
ROPEKIT_API ropekit_status ropekit_detail_muls(const ropekit_tensor* x, float scalar,
                                               const ropekit_tensor* out,
                                               ropekit_device stream_device, void* stream);

/* The arguments are those of the fused form, which the caller has validated. */
ROPEKIT_API ropekit_status ropekit_detail_rope_manual(const ropekit_tables* tables,
                                                      const ropekit_call* call,
                                                      const ropekit_tensor* scratch);

#ifdef __cplusplus
}
#endif

#endif
