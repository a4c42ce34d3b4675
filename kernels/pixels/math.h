/* What the bits of each format mean. Formats are compile-time constants wherever these are used. */
#ifndef LK_PIXELS_MATH_H
#define LK_PIXELS_MATH_H

#include "core/fp8.h"
#include "core/random.h"
#include "pixels/pixels.h"
#include "pixels/srgb.h"

/* A pixel's bytes as little-endian words, padded with zeros. */
typedef struct {
    uint32_t words[4];
} lk_packed;

typedef struct {
    float r, g, b, a;
} lk_rgba;

LK_INLINE lk_rgba lk_make_rgba(float r, float g, float b, float a) {
    const lk_rgba pixel = {r, g, b, a};
    return pixel;
}

LK_INLINE lk_packed lk_make_packed(uint32_t first, uint32_t second) {
    const lk_packed pixel = {{first, second, 0, 0}};
    return pixel;
}

/* The correctly rounded quotient. The GPU multiplies by the reciprocal in two parts, which gives
   the same bits for every field of every format. */
LK_INLINE float lk_fraction(int32_t value, int32_t largest) {
#ifdef __CUDA_ARCH__
    const float high = (float)(1.0 / largest), low = (float)(1.0 / largest - high);
    return fmaf((float)value, high, __fmul_rn((float)value, low));
#else
    return (float)value / (float)largest;
#endif
}

LK_INLINE float lk_read_unorm(uint32_t word, int first_bit, int bits) {
    return lk_fraction((int32_t)(word >> first_bit & ((1u << bits) - 1)), (1 << bits) - 1);
}

LK_INLINE uint32_t lk_write_unorm(float value, int first_bit, int bits) {
    return (uint32_t)lk_round(lk_clamp(value, 0.0f, 1.0f) * (float)((1 << bits) - 1)) << first_bit;
}

LK_INLINE float lk_read_snorm(uint32_t bits) {
    return lk_larger(lk_fraction((int16_t)bits, 32767), -1.0f);
}

LK_INLINE uint32_t lk_write_snorm(float value) {
    return isnan(value) ? 0 : (uint32_t)lk_round(lk_clamp(value, -1.0f, 1.0f) * 32767.0f) & 0xffffu;
}

LK_INLINE float lk_read_half(uint32_t bits) {
    return lk_half_to_float((uint16_t)bits);
}

/* An unsigned float is a float16 without its sign and its last mantissa bits. */
LK_INLINE float lk_read_ufloat(uint32_t word, int first_bit, int bits) {
    return lk_read_half((word >> first_bit & ((1u << bits) - 1)) << (15 - bits));
}

/* From a float16's bits. It truncates, as Direct3D does, so 65504 stays finite. */
LK_INLINE uint32_t lk_write_ufloat(uint32_t half_bits, int first_bit, int bits) {
    const uint32_t size = half_bits & 0x7fffu;
    const uint32_t kept = size > 0x7c00u ? 0x7e00u : half_bits & 0x8000u ? 0 : size;
    return kept >> (15 - bits) << first_bit;
}

LK_INLINE float lk_read_color8(uint32_t word, int first_bit, lk_format format, bool for_half) {
    return format == LK_RGBA8_SRGB || format == LK_BGRA8_SRGB
               ? lk_srgb_to_light(word >> first_bit & 0xffu, for_half)
               : lk_read_unorm(word, first_bit, 8);
}

LK_INLINE uint32_t lk_write_color8(float value, int first_bit, lk_format format) {
    return format == LK_RGBA8_SRGB || format == LK_BGRA8_SRGB ? lk_light_to_srgb(value) << first_bit
                                                              : lk_write_unorm(value, first_bit, 8);
}

LK_INLINE int lk_first_red_bit(lk_format format) {
    return format == LK_BGRA8 || format == LK_BGRA8_SRGB ? 16 : 0;
}

LK_INLINE float lk_power_of_two(int32_t exponent) {
    return lk_bits_float((uint32_t)(exponent + 127) << 23);
}

/* rgb9e5 is three mantissas of nine bits, in units of 2^(exponent - 24). Halves round up. */
LK_INLINE uint32_t lk_shared_mantissa(float value, int32_t exponent) {
    // NOLINTNEXTLINE(bugprone-incorrect-roundings): the value is a float16, and not negative
    return (uint32_t)(int32_t)(value * lk_power_of_two(24 - exponent) + 0.5f);
}

LK_INLINE uint32_t lk_write_rgb9e5(lk_rgba pixel) {
    const float most = 65408.0f, r = lk_clamp(pixel.r, 0.0f, most);
    const float g = lk_clamp(pixel.g, 0.0f, most), b = lk_clamp(pixel.b, 0.0f, most);
    const float largest = lk_larger(lk_larger(r, g), lk_larger(b, 0x1p-16f));
    const int32_t first_try = (int32_t)(lk_float_bits(largest) >> 23) - 127 + 16;
    const int32_t exponent = first_try + (int32_t)(lk_shared_mantissa(largest, first_try) >> 9);
    return lk_shared_mantissa(r, exponent) | lk_shared_mantissa(g, exponent) << 9 |
           lk_shared_mantissa(b, exponent) << 18 | (uint32_t)exponent << 27;
}

LK_INLINE uint32_t lk_write_depth24(float value) {
    const double shifted = (double)lk_clamp(value, 0.0f, 1.0f) * 16777215.0 + 0x1p52;
    uint64_t bits; /* adding 2^52 has left the nearest integer in the low ones */
    memcpy(&bits, &shifted, sizeof bits);
    return (uint32_t)bits;
}

LK_INLINE lk_rgba lk_unpack(lk_format format, lk_packed pixel, bool for_half) {
    const uint32_t word = pixel.words[0], second = pixel.words[1];
    const int red = lk_first_red_bit(format);
    const float unit = lk_power_of_two((int32_t)(word >> 27) - 24);
    switch (format) {
    case LK_RGBA16F:
        return lk_make_rgba(lk_read_half(word), lk_read_half(word >> 16), lk_read_half(second),
                            lk_read_half(second >> 16));
    case LK_RGBA32F:
        return lk_make_rgba(lk_bits_float(word), lk_bits_float(second),
                            lk_bits_float(pixel.words[2]), lk_bits_float(pixel.words[3]));
    case LK_RGBA8:
    case LK_BGRA8:
    case LK_RGBA8_SRGB:
    case LK_BGRA8_SRGB:
        return lk_make_rgba(
            lk_read_color8(word, red, format, for_half), lk_read_color8(word, 8, format, for_half),
            lk_read_color8(word, 16 - red, format, for_half), lk_read_unorm(word, 24, 8));
    case LK_RGB10A2:
        return lk_make_rgba(lk_read_unorm(word, 0, 10), lk_read_unorm(word, 10, 10),
                            lk_read_unorm(word, 20, 10), lk_read_unorm(word, 30, 2));
    case LK_R11G11B10F:
        return lk_make_rgba(lk_read_ufloat(word, 0, 11), lk_read_ufloat(word, 11, 11),
                            lk_read_ufloat(word, 22, 10), 1);
    case LK_RGB9E5:
        return lk_make_rgba((float)(int32_t)(word & 511) * unit,
                            (float)(int32_t)(word >> 9 & 511) * unit,
                            (float)(int32_t)(word >> 18 & 511) * unit, 1);
    case LK_RG16F:
        return lk_make_rgba(lk_read_half(word), lk_read_half(word >> 16), 0, 1);
    case LK_RG32F:
        return lk_make_rgba(lk_bits_float(word), lk_bits_float(second), 0, 1);
    case LK_RG16UNORM:
        return lk_make_rgba(lk_read_unorm(word, 0, 16), lk_read_unorm(word, 16, 16), 0, 1);
    case LK_RG16SNORM:
        return lk_make_rgba(lk_read_snorm(word), lk_read_snorm(word >> 16), 0, 1);
    case LK_R16F:
        return lk_make_rgba(lk_read_half(word), 0, 0, 1);
    case LK_R32F:
        return lk_make_rgba(lk_bits_float(word), 0, 0, 1);
    case LK_R16UNORM:
        return lk_make_rgba(lk_read_unorm(word, 0, 16), 0, 0, 1);
    case LK_DEPTH24:
        return lk_make_rgba(lk_read_unorm(word, 0, 24), 0, 0, 1);
    default:
        return lk_make_rgba(lk_e4m3_to_float((uint8_t)word), 0, 0, 1);
    }
}

/* For formats of at most a word. */
LK_INLINE uint32_t lk_pack_word(lk_format format, lk_rgba pixel) {
    const int red = lk_first_red_bit(format);
    switch (format) {
    case LK_RGBA8:
    case LK_BGRA8:
    case LK_RGBA8_SRGB:
    case LK_BGRA8_SRGB:
        return lk_write_color8(pixel.r, red, format) | lk_write_color8(pixel.g, 8, format) |
               lk_write_color8(pixel.b, 16 - red, format) | lk_write_unorm(pixel.a, 24, 8);
    case LK_RGB10A2:
        return lk_write_unorm(pixel.r, 0, 10) | lk_write_unorm(pixel.g, 10, 10) |
               lk_write_unorm(pixel.b, 20, 10) | lk_write_unorm(pixel.a, 30, 2);
    case LK_RGB9E5:
        return lk_write_rgb9e5(pixel);
    case LK_RG16F:
        return lk_pack_halves(pixel.r, pixel.g);
    case LK_RG16UNORM:
        return lk_write_unorm(pixel.r, 0, 16) | lk_write_unorm(pixel.g, 16, 16);
    case LK_RG16SNORM:
        return lk_write_snorm(pixel.r) | lk_write_snorm(pixel.g) << 16;
    case LK_R16F:
        return lk_float_to_half(pixel.r);
    case LK_R32F:
        return lk_float_bits(pixel.r);
    case LK_R16UNORM:
        return lk_write_unorm(pixel.r, 0, 16);
    case LK_DEPTH24:
        return lk_write_depth24(pixel.r);
    default:
        return lk_float_to_e4m3(pixel.r);
    }
}

/* Drawn levels are uniform but one lower, and 0 at least: that cancels lk_dither_offset's 1. */
LK_INLINE uint16_t lk_noise_at(const lk_convert_args *args, int64_t x) {
    if (args->noise) {
        return args->noise[x];
    }
    return (uint16_t)(lk_max((int)(lk_random_bits(args->key, (uint32_t)x) >> 25) - 1, 0) << 9);
}

/* The pixel in column `x`. */
LK_INLINE lk_packed lk_convert(lk_format from, lk_format to, lk_packed pixel,
                               const lk_convert_args *args, int64_t x) {
    if (from == to) {
        return pixel;
    }
    const lk_rgba value = lk_unpack(from, pixel, to == LK_RGBA16F);
    const lk_packed floats = {{lk_float_bits(value.r), lk_float_bits(value.g),
                               lk_float_bits(value.b), lk_float_bits(value.a)}};
    switch (to) {
    case LK_RGBA16F:
        return lk_make_packed(lk_pack_halves(value.r, value.g), lk_pack_halves(value.b, value.a));
    case LK_RGBA32F:
        return floats;
    case LK_RG32F:
        return lk_make_packed(floats.words[0], floats.words[1]);
    case LK_R11G11B10F: /* always from rgba16f */
        return lk_make_packed(lk_write_ufloat(pixel.words[0], 0, 11) |
                                  lk_write_ufloat(pixel.words[0] >> 16, 11, 11) |
                                  lk_write_ufloat(pixel.words[1], 22, 10),
                              0);
    case LK_FP8_DITHERED:
        return lk_make_packed(lk_dither_to_e4m3(value.r, lk_noise_at(args, x)), 0);
    default:
        return lk_make_packed(lk_pack_word(to, value), 0);
    }
}

/* Each half of these counts for the float16 values in that half of the words, up to 65535. */
typedef struct {
    uint32_t nans, nonfinite;
} lk_tally;

LK_INLINE void lk_tally_halves(lk_tally *tally, uint32_t word) {
    const uint32_t sizes = word & 0x7fff7fffu; /* the sums carry into the signs' places */
    tally->nans += (sizes + 0x03ff03ffu) >> 15 & 0x00010001u;
    tally->nonfinite += (sizes + 0x04000400u) >> 15 & 0x00010001u;
}

LK_INLINE int lk_sum_of_halves(uint32_t word) {
    return (int)((word & 0xffffu) + (word >> 16));
}

#endif
