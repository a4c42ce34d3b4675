/* Instructions that the upscaler's kernels need by name, one function for each. */
#ifndef LK_UPSCALER_PTX_CUH
#define LK_UPSCALER_PTX_CUH

#include <cuda_fp8.h>

#include "core/tensor_core.cuh"

namespace lk {

/* From global to shared memory, without passing through registers. */
template <typename Unit> __device__ __forceinline__ void start_copy(Unit *to, const Unit *from) {
    if constexpr (sizeof(Unit) == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)),
                     "l"(from));
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)),
                     "l"(from), "n"(sizeof(Unit)));
    }
}

/* The same, but unless `wanted` it reads nothing and writes zeros. */
__device__ __forceinline__ void start_copy(uint4 *to, const uint4 *from, bool wanted) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(wanted ? 16 : 0));
}

/* Waits for this thread's copies. */
__device__ __forceinline__ void finish_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}

/* Barriers of `threads` threads. Number 0 is that of __syncthreads. */
__device__ __forceinline__ void wait_at(int barrier, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ __forceinline__ void arrive_at(int barrier, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

/* Clamped to ±limit. NaN stays NaN. */
__device__ __forceinline__ half2 limited(half2 pair, float limit) {
    const half2 limits = __float2half2_rn(limit);
#if __CUDA_ARCH__ >= 860
    uint32_t bits = as_bits(pair);
    asm("min.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(bits) : "r"(as_bits(limits)));
    return as_half2(bits);
#else
    return __hmin2_nan(__hmax2_nan(pair, __hneg2(limits)), limits);
#endif
}

/* Between two float16 values and their e4m3 codes, which are a word's low half. */
__device__ __forceinline__ uint32_t to_codes(half2 pair) {
    return __nv_cvt_halfraw2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
}

__device__ __forceinline__ uint32_t from_codes(uint32_t two) {
    return as_bits(__nv_cvt_fp8x2_to_halfraw2(static_cast<uint16_t>(two), __NV_E4M3));
}

/* A word of shared memory. Given a pointer, the compiler would work out its address anew. */
__device__ __forceinline__ uint32_t load_word(uint32_t address) {
    uint32_t word;
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address));
    return word;
}

/* From shared memory in one read, which the compiler would split if some of it went unused. */
__device__ __forceinline__ uint4 load_vector(const uint4 *from) {
    uint4 words;
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(shared_address(from)));
    return words;
}

/* A fragment of 16 channels of 16 pixels. Lane l names eight channels of pixel l % 16 in shared
   memory: the first eight if l < 16, and otherwise the last. */
__device__ __forceinline__ void load_fragment(uint32_t *four, uint32_t channels) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])
                 : "r"(channels)
                 : "memory");
}

/* Eight channels of 32 pixels. Lane 4g + t has two, for pixels g, g + 8, g + 16 and g + 24. */
__device__ __forceinline__ void store_vectors(uint4 *pixels, const uint32_t (&four)[4]) {
#if LK_HAS_WGMMA
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(&pixels[lane_index()])),
                 "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3])
                 : "memory");
#else
#pragma unroll
    for (int i = 0; i < 4; i++) {
        reinterpret_cast<uint32_t *>(&pixels[8 * i])[lane_index()] = four[i];
    }
#endif
}

#if LK_HAS_WGMMA
namespace wgmma {

/* More shapes of core/wgmma.cuh's product: d[64 x 24] in float16. */
template <bool Transposed, bool Add>
__device__ __forceinline__ void from_registers(uint32_t (&d)[6], const uint32_t *a, uint64_t b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n24k16.f16.f16.f16 "
                 "{%0, %1, %2, %3, %4, %5}, {%6, %7, %8, %9}, %10, %12, 1, 1, %11;"
                 : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]), "+r"(d[4]), "+r"(d[5])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{Transposed}),
                   "n"(int{Add}));
}

/* The same for 32 and 48 columns. */
template <bool Transposed, bool Add>
__device__ __forceinline__ void from_registers(uint32_t (&d)[8], const uint32_t *a, uint64_t b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f16.f16.f16 "
                 "{%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9, %10, %11}, %12, %14, 1, 1, %13;"
                 : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]), "+r"(d[4]), "+r"(d[5]),
                   "+r"(d[6]), "+r"(d[7])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{Transposed}),
                   "n"(int{Add}));
}

template <bool Transposed, bool Add>
__device__ __forceinline__ void from_registers(uint32_t (&d)[12], const uint32_t *a, uint64_t b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n48k16.f16.f16.f16 "
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11}, {%12, %13, %14, %15}, "
                 "%16, %18, 1, 1, %17;"
                 : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]), "+r"(d[4]), "+r"(d[5]),
                   "+r"(d[6]), "+r"(d[7]), "+r"(d[8]), "+r"(d[9]), "+r"(d[10]), "+r"(d[11])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{Transposed}),
                   "n"(int{Add}));
}

/* The same for 64 columns in float32. */
template <bool Transposed, bool Add>
__device__ __forceinline__ void from_registers(float (&d)[32], const uint32_t *a, uint64_t b) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, "
        "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, "
        "%33, %34, %35}, %36, %38, 1, 1, %37;"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]),
          "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]),
          "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]),
          "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]),
          "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{Transposed}), "n"(int{Add}));
}

/* d[64 x 64] += a[64 x 32] b, where two e4m3 codes take the place of each float16 input. */
__device__ __forceinline__ void codes_from_registers(uint32_t (&d)[16], const uint32_t *a,
                                                     uint64_t b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.f16.e4m3.e4m3 "
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, "
                 "{%16, %17, %18, %19}, %20, 1, 1, 1;"
                 : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]), "+r"(d[4]), "+r"(d[5]),
                   "+r"(d[6]), "+r"(d[7]), "+r"(d[8]), "+r"(d[9]), "+r"(d[10]), "+r"(d[11]),
                   "+r"(d[12]), "+r"(d[13]), "+r"(d[14]), "+r"(d[15])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

} // namespace wgmma
#endif

} // namespace lk

#endif
