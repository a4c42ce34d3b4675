/* Scalar maths and number formats for both devices. The host versions are free of branches and
   of libm calls, so loops over them vectorise. */
#ifndef LK_CORE_SCALAR_H
#define LK_CORE_SCALAR_H

#include <math.h>
#include <string.h>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

#include "core/common.h"

#define LK_HALF_MAX 65504.0f

LK_INLINE uint32_t lk_float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

LK_INLINE float lk_bits_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

LK_INLINE bool lk_is_finite(float value) {
    return fabsf(value) < INFINITY;
}

/* NaN gives `low`. */
LK_INLINE float lk_clamp(float value, float low, float high) {
#ifdef __CUDA_ARCH__
    return fminf(fmaxf(value, low), high);
#else
    const float raised = value > low ? value : low;
    return raised < high ? raised : high;
#endif
}

LK_INLINE float lk_clamp_keeping_nan(float value, float low, float high) {
#ifdef __CUDA_ARCH__
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(low));
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(high));
    return value;
#else
    const float raised = value < low ? low : value;
    return raised > high ? high : raised;
#endif
}

/* The nearest integer, ties to even, for |value| < 2^22. */
LK_INLINE int32_t lk_round(float value) {
    const float shifter = 12582912.0f; /* 1.5 * 2^23: adding it leaves no fraction bits */
    return (int32_t)(lk_float_bits(value + shifter) - lk_float_bits(shifter));
}

/* The largest integer not above `value`, for |value| < 2^22. */
LK_INLINE int32_t lk_floor(float value, float *fraction) {
#ifdef __CUDA_ARCH__
    const float shifter = 12582912.0f, shifted = __fadd_rd(value, shifter);
    *fraction = value - (shifted - shifter);
    return (int32_t)(lk_float_bits(shifted) - lk_float_bits(shifter));
#else
    const int32_t whole = (int32_t)value - ((float)(int32_t)value > value);
    *fraction = value - (float)whole;
    return whole;
#endif
}

/* a * b + c, fused where the instruction set can. Elsewhere fmaf would be a call to libm. */
LK_INLINE float lk_fma(float a, float b, float c) {
#if defined(__CUDA_ARCH__) || defined(__FP_FAST_FMAF)
    return fmaf(a, b, c);
#else
    return a * b + c;
#endif
}

LK_INLINE float lk_larger(float a, float b) {
#ifdef __CUDA_ARCH__
    return fmaxf(a, b);
#else
    return a > b ? a : b;
#endif
}

/* These four are within two units in the last place. The GPU flushes subnormals. */

LK_INLINE float lk_sqrt(float value) {
#ifdef __CUDA_ARCH__
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
#else
    return sqrtf(value);
#endif
}

LK_INLINE float lk_inverse_sqrt(float value) {
#ifdef __CUDA_ARCH__
    asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
#else
    return 1.0f / sqrtf(value);
#endif
}

LK_INLINE float lk_inverse(float value) {
#ifdef __CUDA_ARCH__
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
#else
    return 1.0f / value;
#endif
}

/* 2^power, for power <= 60. The CPU gives 0 below 2^-60, so that products stay normal and fast. */
LK_INLINE float lk_exp2(float power) {
#ifdef __CUDA_ARCH__
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
    return power;
#else
    const float bounded = lk_clamp_keeping_nan(power, -61.0f, 61.0f);
    const int32_t whole = lk_round(bounded);
    const float x = (bounded - (float)whole) * 0.69314718f;
    const float high = 1.0f / 24 + x * (1.0f / 120 + x * (1.0f / 720));
    const float series = 1.0f + x * (1.0f + x * (0.5f + x * (1.0f / 6 + x * high)));
    return power < -60.0f ? 0.0f : series * lk_bits_float((uint32_t)(whole + 127) << 23);
#endif
}

/* For a value of at least 2^-126, infinity or NaN. Within 2^-22, or two units in the last place. */
LK_INLINE float lk_log2(float value) {
#ifdef __CUDA_ARCH__
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
#else
    const int32_t whole = (int32_t)(lk_float_bits(value) - lk_float_bits(0.70710678f)) >> 23;
    const float near_one = lk_bits_float(lk_float_bits(value) - ((uint32_t)whole << 23));
    const float x = (near_one - 1.0f) / (near_one + 1.0f), y = x * x; /* the series of artanh */
    const float series = x * (1.0f + y * (1.0f / 3 + y * (0.2f + y * (1.0f / 7))));
    return value < INFINITY ? (float)whole + 2.88539008f * series : value;
#endif
}

LK_INLINE float lk_half_to_float(uint16_t half_bits) {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(half_bits));
#else
    const uint32_t magnitude = half_bits & 0x7fffu;
    const uint32_t rebias = magnitude >= 0x7c00u ? 0x70000000u : 0x38000000u;
    const float value = magnitude < 0x0400u ? (float)(int32_t)magnitude * 0x1p-24f
                                            : lk_bits_float((magnitude << 13) + rebias);
    return lk_bits_float(lk_float_bits(value) | (uint32_t)(half_bits & 0x8000u) << 16);
#endif
}

/* Nearest even; overflow gives infinity. */
LK_INLINE uint16_t lk_float_to_half(float value) {
#ifdef __CUDA_ARCH__
    return __half_as_ushort(__float2half_rn(value));
#else
    const uint32_t magnitude = lk_float_bits(value) & 0x7fffffffu;
    /* One unit in the last place of 0.5f is 2^-24, the spacing of float16 subnormals. */
    const uint32_t subnormal = lk_float_bits(fabsf(value) + 0.5f) - lk_float_bits(0.5f);
    const uint32_t normal = (magnitude - 0x38000000u + 0x0fffu + (magnitude >> 13 & 1u)) >> 13;
    const uint32_t special = magnitude > 0x7f800000u ? 0x7e00u : 0x7c00u;
    const uint32_t finite = magnitude < 0x38800000u ? subnormal : normal;
    return (uint16_t)((magnitude >= 0x47800000u ? special : finite) |
                      (lk_float_bits(value) >> 16 & 0x8000u));
#endif
}

/* Two float16 values in a word, the first in its low half. */
LK_INLINE uint32_t lk_pack_halves(float low, float high) {
#ifdef __CUDA_ARCH__
    const __half2_raw pair = __floats2half2_rn(low, high);
    uint32_t bits;
    memcpy(&bits, &pair, sizeof bits);
    return bits;
#else
    return lk_float_to_half(low) | (uint32_t)lk_float_to_half(high) << 16;
#endif
}

#endif
