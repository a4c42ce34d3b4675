#include "core/gpu.h"

#include <cstdio>

#include "core/launch.cuh"

namespace {

__global__ void probe_kernel() {}

cudaStream_t as_stream(void *stream) {
    return static_cast<cudaStream_t>(stream);
}

cudaEvent_t as_event(void *event) {
    return static_cast<cudaEvent_t>(event);
}

} // namespace

const char *lk_status_text(lk_status status) {
    return cudaGetErrorString(static_cast<cudaError_t>(status));
}

int lk_gpu_runtime_version() {
    return CUDART_VERSION;
}

int lk_gpu_driver_version() {
    int version = 0;
    return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

lk_status lk_gpu_count(int *count) {
    return cudaGetDeviceCount(count);
}

lk_status lk_gpu_describe(int device, lk_gpu_properties *properties) {
    cudaDeviceProp found;
    LK_TRY(cudaGetDeviceProperties(&found, device));
    snprintf(properties->name, sizeof properties->name, "%s", found.name);
    properties->major = found.major;
    properties->minor = found.minor;
    properties->memory_bytes = found.totalGlobalMem;
    return LK_OK;
}

lk_status lk_gpu_current(int *device) {
    return cudaGetDevice(device);
}

lk_status lk_gpu_enter(int device, int *previous) {
    int current = 0;
    *previous = LK_CPU;
    LK_TRY(cudaGetDevice(&current));
    if (current != device) {
        LK_TRY(cudaSetDevice(device));
        *previous = current;
    }
    return LK_OK;
}

void lk_gpu_leave(int previous) {
    if (previous != LK_CPU) {
        cudaSetDevice(previous);
    }
}

lk_status lk_gpu_probe() {
    cudaFuncAttributes attributes;
    return cudaFuncGetAttributes(&attributes, probe_kernel);
}

lk_status lk_gpu_memory_in_use(size_t *bytes) {
    size_t available = 0, total = 0;
    LK_TRY(cudaMemGetInfo(&available, &total));
    *bytes = total - available;
    return LK_OK;
}

lk_status lk_gpu_allocate(size_t bytes, void **data) {
    return cudaMalloc(data, bytes);
}

void lk_gpu_free(void *data) {
    /* The garbage collector may call this in the middle of a graph capture, which the default
       mode would invalidate. */
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    cudaFree(data);
    cudaThreadExchangeStreamCaptureMode(&mode);
}

lk_status lk_gpu_copy(void *to, const void *from, size_t bytes, void *stream) {
    LK_TRY(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, as_stream(stream)));
    return cudaStreamSynchronize(as_stream(stream));
}

lk_status lk_gpu_zero(void *data, size_t bytes, void *stream) {
    return cudaMemsetAsync(data, 0, bytes, as_stream(stream));
}

lk_status lk_gpu_synchronize() {
    return cudaDeviceSynchronize();
}

lk_status lk_stream_synchronize(void *stream) {
    return cudaStreamSynchronize(as_stream(stream));
}

bool lk_stream_is_capturing(void *stream) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    return cudaStreamIsCapturing(as_stream(stream), &status) == cudaSuccess &&
           status != cudaStreamCaptureStatusNone;
}

lk_status lk_stream_follow(void *waiter, void *stream) {
    void *event = nullptr;
    lk_status status = lk_event_record(&event, stream, false);
    if (status == LK_OK) {
        status = cudaStreamWaitEvent(as_stream(waiter), as_event(event));
    }
    lk_event_destroy(event);
    return status;
}

lk_status lk_stream_wait(void *stream, void *event) {
    const unsigned flags = lk_stream_is_capturing(stream) ? cudaEventWaitExternal : 0;
    return cudaStreamWaitEvent(as_stream(stream), as_event(event), flags);
}

lk_status lk_event_record(void **event, void *stream, bool timed) {
    if (!*event) {
        cudaEvent_t created = nullptr;
        LK_TRY(cudaEventCreateWithFlags(&created, timed ? 0 : cudaEventDisableTiming));
        *event = created;
    }
    return cudaEventRecord(as_event(*event), as_stream(stream));
}

lk_status lk_event_milliseconds(void *start, void *stop, float *milliseconds) {
    LK_TRY(cudaEventSynchronize(as_event(stop)));
    return cudaEventElapsedTime(milliseconds, as_event(start), as_event(stop));
}

void lk_event_destroy(void *event) {
    if (event) {
        cudaEventDestroy(as_event(event));
    }
}
