/* The CUDA runtime as the bindings need it. gpu.cu implements it; gpu_absent.c stands in for it
   in a build without CUDA. Streams are cudaStream_t and events cudaEvent_t. */
#ifndef LK_CORE_GPU_H
#define LK_CORE_GPU_H

#include "core/common.h"

typedef struct {
    char name[256];
    int major, minor; /* compute capability */
    size_t memory_bytes;
} lk_gpu_properties;

LK_API const char *lk_status_text(lk_status status);

/* As 1000 * major + 10 * minor; 0 where there is none. */
LK_API int lk_gpu_runtime_version(void);
LK_API int lk_gpu_driver_version(void);

LK_API lk_status lk_gpu_count(int *count);
LK_API lk_status lk_gpu_describe(int device, lk_gpu_properties *properties);
LK_API lk_status lk_gpu_current(int *device);

/* Makes `device` current; pass `*previous` to lk_gpu_leave afterwards. */
LK_API lk_status lk_gpu_enter(int device, int *previous);
LK_API void lk_gpu_leave(int previous);

/* The rest act on the current device. */

/* Fails if this build holds no code that the card can run. */
LK_API lk_status lk_gpu_probe(void);
LK_API lk_status lk_gpu_memory_in_use(size_t *bytes);
LK_API lk_status lk_gpu_allocate(size_t bytes, void **data);
/* Waits for all work on the device, so no stream can still be using `data`. */
LK_API void lk_gpu_free(void *data);
/* Between host and device, in either direction; complete on return. */
LK_API lk_status lk_gpu_copy(void *to, const void *from, size_t bytes, void *stream);
LK_API lk_status lk_gpu_zero(void *data, size_t bytes, void *stream);
LK_API lk_status lk_gpu_synchronize(void);

LK_API lk_status lk_stream_synchronize(void *stream);
LK_API bool lk_stream_is_capturing(void *stream);
/* Later work on `waiter` starts after the work now in `stream`. */
LK_API lk_status lk_stream_follow(void *waiter, void *stream);
LK_API lk_status lk_stream_wait(void *stream, void *event);

/* Creates `*event` if it is NULL. */
LK_API lk_status lk_event_record(void **event, void *stream, bool timed);
/* Waits for `stop`. */
LK_API lk_status lk_event_milliseconds(void *start, void *stop, float *milliseconds);
LK_API void lk_event_destroy(void *event);

#endif
