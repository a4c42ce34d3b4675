/* gpu.h for a build without CUDA: every request fails, and says why. */
#include "core/gpu.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

const char *lk_status_text(lk_status status) {
    return "lightkiln was built without CUDA";
}

int lk_gpu_runtime_version(void) {
    return 0;
}

int lk_gpu_driver_version(void) {
    return 0;
}

lk_status lk_gpu_count(int *count) {
    return LK_BUILT_WITHOUT_CUDA;
}

lk_status lk_gpu_describe(int device, lk_gpu_properties *properties) {
    return LK_BUILT_WITHOUT_CUDA;
}

lk_status lk_gpu_current(int *device) {
    return LK_BUILT_WITHOUT_CUDA;
}

lk_status lk_gpu_enter(int device, int *previous) {
    return LK_BUILT_WITHOUT_CUDA;
}

void lk_gpu_leave(int previous) {}

lk_status lk_gpu_probe(void) {
    return LK_BUILT_WITHOUT_CUDA;
}

lk_status lk_gpu_memory_in_use(size_t *bytes) {
    return LK_BUILT_WITHOUT_CUDA;
}

lk_status lk_gpu_allocate(size_t bytes, void **data) {
    return LK_BUILT_WITHOUT_CUDA;
}

void lk_gpu_free(void *data) {}

lk_status lk_gpu_copy(void *to, const void *from, size_t bytes, void *stream) {
    return LK_BUILT_WITHOUT_CUDA;
}

lk_status lk_gpu_zero(void *data, size_t bytes, void *stream) {
    return LK_BUILT_WITHOUT_CUDA;
}

lk_status lk_gpu_synchronize(void) {
    return LK_BUILT_WITHOUT_CUDA;
}

lk_status lk_stream_synchronize(void *stream) {
    return LK_BUILT_WITHOUT_CUDA;
}

bool lk_stream_is_capturing(void *stream) {
    return false;
}

lk_status lk_stream_follow(void *waiter, void *stream) {
    return LK_BUILT_WITHOUT_CUDA;
}

lk_status lk_stream_wait(void *stream, void *event) {
    return LK_BUILT_WITHOUT_CUDA;
}

lk_status lk_event_record(void **event, void *stream, bool timed) {
    return LK_BUILT_WITHOUT_CUDA;
}

lk_status lk_event_milliseconds(void *start, void *stop, float *milliseconds) {
    return LK_BUILT_WITHOUT_CUDA;
}

void lk_event_destroy(void *event) {}
