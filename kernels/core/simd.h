/* The widest float vector of the instruction set being compiled, and a small matrix product. */
#ifndef LK_CORE_SIMD_H
#define LK_CORE_SIMD_H

#include "core/common.h"

#ifdef __FMA__
#include <immintrin.h>
#endif

#ifdef __AVX512F__
enum { LK_LANES = 16, LK_ACCUMULATORS = 16 };
#elif defined(__FMA__)
enum { LK_LANES = 8, LK_ACCUMULATORS = 8 };
#else
enum { LK_LANES = 4, LK_ACCUMULATORS = 8 };
#endif

#define LK_ALIGNED _Alignas(64)

typedef float lk_vector __attribute__((vector_size(4 * LK_LANES), aligned(4), may_alias));

/* a * b + c, fused where the instruction set can. */
LK_INLINE lk_vector lk_multiply_add(float a, lk_vector b, lk_vector c) {
#ifdef __AVX512F__
    return _mm512_fmadd_ps(_mm512_set1_ps(a), b, c);
#elif defined(__FMA__)
    return _mm256_fmadd_ps(_mm256_set1_ps(a), b, c);
#else
    return a * b + c;
#endif
}

/* out[m][n] = start[m * start_stride + n] + sum over k of a[m * a_row + k * a_column] * b[k][n]

   Every size and stride must be a compile-time constant, so that the sums stay in registers.
   `rows` is a multiple of 8 and `columns` is 16 or a multiple of 64. `start` may be NULL (zero),
   one row (stride 0) or `out` itself. */
typedef struct {
    int rows, columns, depth;
    const float *a;
    int a_row, a_column;
    const float *b;
    const float *start;
    int start_stride;
    float *out;
} lk_product;

LK_INLINE void lk_multiply(const lk_product p) {
    const int wide = lk_min(LK_ACCUMULATORS / 4, p.columns / LK_LANES);
    const int tall = lk_min(LK_ACCUMULATORS / wide, 8);
    for (int m = 0; m < p.rows; m += tall) {
        for (int n = 0; n < p.columns; n += wide * LK_LANES) {
            lk_vector sums[LK_ACCUMULATORS];
#pragma GCC unroll 16
            for (int i = 0; i < tall * wide; i++) {
                const int at = (m + i / wide) * p.start_stride + n + i % wide * LK_LANES;
                sums[i] = p.start ? *(const lk_vector *)&p.start[at] : (lk_vector){0};
            }
            for (int k = 0; k < p.depth; k++) {
#pragma GCC unroll 16
                for (int i = 0; i < tall * wide; i++) {
                    const float a = p.a[(m + i / wide) * p.a_row + k * p.a_column];
                    const int at = k * p.columns + n + i % wide * LK_LANES;
                    sums[i] = lk_multiply_add(a, *(const lk_vector *)&p.b[at], sums[i]);
                }
            }
#pragma GCC unroll 16
            for (int i = 0; i < tall * wide; i++) {
                *(lk_vector *)&p.out[(m + i / wide) * p.columns + n + i % wide * LK_LANES] =
                    sums[i];
            }
        }
    }
}

#endif
