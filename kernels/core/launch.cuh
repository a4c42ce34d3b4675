/* Launching kernels, and the warp-wide helpers that they share. */
#ifndef LK_CORE_LAUNCH_CUH
#define LK_CORE_LAUNCH_CUH

#include <cuda_runtime.h>

#include <atomic>

#include "core/common.h"

namespace lk {

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

struct launch_shape {
    int blocks, threads;
    size_t shared_bytes = 0;
    int layers = 1; /* gridDim.y */
};

/* Returns this launch's own status, which cudaGetLastError would mix with earlier failures. */
template <typename Args>
lk_status launch(void (*kernel)(Args), launch_shape shape, lk_target target, const Args &args) {
    void *arguments[] = {const_cast<Args *>(&args)};
    return cudaLaunchKernel(kernel, dim3(shape.blocks, shape.layers), dim3(shape.threads),
                            arguments, shape.shared_bytes,
                            static_cast<cudaStream_t>(target.stream));
}

/* The shape that fills the card with blocks of `Kernel` as large as its launch bounds, each with
   shared_bytes(threads) of dynamic shared memory. The runtime is asked once per device. */
template <auto Kernel>
lk_status resident_shape(int device, size_t (*shared_bytes)(int threads), launch_shape *shape) {
    constexpr int CACHED_DEVICES = 64, THREAD_BITS = 11;
    static std::atomic<int> cache[CACHED_DEVICES];
    int packed = device < CACHED_DEVICES ? cache[device].load() : 0;
    if (packed == 0) {
        cudaFuncAttributes attributes;
        LK_TRY(cudaFuncGetAttributes(&attributes, Kernel));
        const int threads = attributes.maxThreadsPerBlock;
        const size_t bytes = shared_bytes(threads);
        int processors = 0, resident = 0;
        LK_TRY(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    static_cast<int>(bytes)));
        LK_TRY(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
        LK_TRY(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, Kernel, threads, bytes));
        packed = (processors * lk_max(resident, 1)) << THREAD_BITS | threads;
        if (device < CACHED_DEVICES) {
            cache[device] = packed;
        }
    }
    const int threads = packed & ((1 << THREAD_BITS) - 1);
    *shape = {packed >> THREAD_BITS, threads, shared_bytes(threads)};
    return LK_OK;
}

template <typename Layout> __device__ __forceinline__ Layout &dynamic_shared() {
    extern __shared__ __align__(128) unsigned char dynamic_shared_bytes[];
    return *reinterpret_cast<Layout *>(dynamic_shared_bytes);
}

__device__ __forceinline__ int lane_index() {
    return static_cast<int>(threadIdx.x % WARP);
}

/* The sum over this lane and those before it. */
template <typename Integer> __device__ __forceinline__ Integer running_count(Integer count) {
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const Integer earlier = __shfl_up_sync(ALL_LANES, count, distance);
        count += lane_index() >= distance ? earlier : 0;
    }
    return count;
}

/* Passed through a shuffle so that the compiler knows all lanes agree. */
__device__ __forceinline__ int warp_index() {
    return __shfl_sync(ALL_LANES, static_cast<int>(threadIdx.x / WARP), 0);
}

__device__ __forceinline__ int thread_number() {
    return static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
}

/* The sum over lanes whose numbers differ only in the bits from `first_bit` up, in each of them. */
__device__ __forceinline__ float warp_sum(float value, int first_bit = 1) {
    for (int bit = first_bit; bit < WARP; bit *= 2) {
        value += __shfl_xor_sync(ALL_LANES, value, bit);
    }
    return value;
}

__device__ __forceinline__ void prefetch(const void *address) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

/* Into L2 alone. */
__device__ __forceinline__ void prefetch_far(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

} // namespace lk

#endif
