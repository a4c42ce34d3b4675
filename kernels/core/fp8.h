/* FP8 E4M3FN: four exponent bits, three of mantissa, no infinities, and ±448 at most. */
#ifndef LK_CORE_FP8_H
#define LK_CORE_FP8_H

#include "core/scalar.h"

#define LK_E4M3_MAX 448.0f

/* Its fields, moved up by seven bits, are a float16 that is 2^8 times too small. */
LK_INLINE float lk_e4m3_to_float(uint8_t code) {
    const float value = lk_half_to_float((uint16_t)((code & 0x80) << 8 | (code & 0x7f) << 7));
    return (code & 0x7f) == 0x7f ? NAN : value * 256.0f;
}

/* Nearest even. Infinities saturate too, and NaN stays NaN. */
LK_INLINE uint8_t lk_float_to_e4m3(float value) {
    const float size = lk_clamp(fabsf(value), 0.0f, LK_E4M3_MAX);
    const uint32_t bits = lk_float_bits(size);
    /* One unit in the last place of 2^14 is 2^-9, the spacing of the subnormals. */
    const uint32_t subnormal = lk_float_bits(size + 0x1p14f) - lk_float_bits(0x1p14f);
    const uint32_t normal = (bits - 0x3c000000u + 0x7ffffu + (bits >> 20 & 1u)) >> 20;
    const uint32_t code = isnan(value) ? 0x7fu : size < 0x1p-6f ? subnormal : normal;
    return (uint8_t)(code | (lk_float_bits(value) >> 24 & 0x80u));
}

/* What dithering adds to the bits of a float16, before it clears their low seven. The model adds
   the noise's top seven bits in the binade above, where a sum of 127 rounds up: hence the 1. */
LK_INLINE uint32_t lk_dither_offset(uint16_t noise) {
    return (noise >> 9) + 1u;
}

/* Stochastic rounding, through float16. Results below 2^-6 then round to nearest even. */
LK_INLINE uint8_t lk_dither_to_e4m3(float value, uint16_t noise) {
    const uint32_t bits = lk_float_to_half(lk_clamp(value, -1024.0f, 1024.0f));
    const uint32_t sum = bits + lk_dither_offset(noise);
    const uint32_t kept = sum == 0x8001u ? 0 : sum & 0xff80u; /* -0 less -0 is +0 */
    return lk_float_to_e4m3(isnan(value) ? value : lk_half_to_float((uint16_t)kept));
}

#endif
