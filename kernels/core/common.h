/* What every kernel file needs: linkage, status codes and where a call runs. */
#ifndef LK_CORE_COMMON_H
#define LK_CORE_COMMON_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __CUDACC__
#define LK_INLINE static __host__ __device__ __forceinline__
#else
#define LK_INLINE static inline __attribute__((always_inline, unused))
#endif

#ifdef __cplusplus
#define LK_API extern "C"
#define LK_CONSTEXPR constexpr
#else
#define LK_API extern
#define LK_CONSTEXPR
#endif

/* Loops over register arrays must unroll, or a GPU moves the arrays to memory. */
#ifdef __CUDA_ARCH__
#define LK_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define LK_UNROLL
#else
#define LK_UNROLL _Pragma("GCC unroll 32")
#endif

/* LK_OK, LK_BUILT_WITHOUT_CUDA, or a cudaError_t. */
typedef int lk_status;
enum { LK_BUILT_WITHOUT_CUDA = -1, LK_OK = 0, LK_OUT_OF_MEMORY = 2 };

/* Returns from the calling function if `call` fails. */
#define LK_TRY(call)                                                                               \
    do {                                                                                           \
        const lk_status lk_failure = (lk_status)(call);                                            \
        if (lk_failure != LK_OK) {                                                                 \
            return lk_failure;                                                                     \
        }                                                                                          \
    } while (0)

enum { LK_CPU = -1 };

typedef struct {
    int device;   /* LK_CPU, or the ordinal of a GPU that the caller has made current */
    void *stream; /* a cudaStream_t; unused on the CPU */
} lk_target;

LK_INLINE int lk_min(int a, int b) {
    return a < b ? a : b;
}

LK_INLINE int lk_max(int a, int b) {
    return a > b ? a : b;
}

LK_INLINE bool lk_is_aligned(const void *address, unsigned bytes) {
    return (uintptr_t)address % bytes == 0;
}

LK_INLINE int lk_ceil_div(int count, int size) {
    return (count + size - 1) / size;
}

#endif
