/* Reading a frame's planes, pixel by pixel and bilinearly. `packed` is a compile-time constant:
   see lk_frame_inputs. */
#ifndef LK_UPSCALER_TEXELS_H
#define LK_UPSCALER_TEXELS_H

#if defined(__F16C__) && !defined(__CUDACC__)
#include <immintrin.h>
#endif

#include "upscaler/upscaler.h"

typedef struct {
    float v[4];
} lk_texel;

/* From 2 or 4 float16 values. */
LK_INLINE lk_texel lk_unpack_texel(uint64_t halves, int channels) {
    lk_texel texel = {{0}};
#ifdef __CUDA_ARCH__
    uint32_t words[2]; /* split by hand, or the compiler shifts each value out of all 64 bits */
    asm("mov.b64 {%0, %1}, %2;" : "=r"(words[0]), "=r"(words[1]) : "l"(halves));
    __half2 pairs[2];
    memcpy((void *)pairs, words, sizeof pairs);
    LK_UNROLL
    for (int c = 0; c < channels; c++) {
        texel.v[c] = c % 2 ? __high2float(pairs[c / 2]) : __low2float(pairs[c / 2]);
    }
#elif defined(__F16C__) && !defined(__CUDACC__)
    (void)channels;
    _mm_storeu_ps(texel.v, _mm_cvtph_ps(_mm_cvtsi64_si128((long long)halves)));
#else
    LK_UNROLL
    for (int c = 0; c < channels; c++) {
        texel.v[c] = lk_half_to_float((uint16_t)(halves >> 16 * c));
    }
#endif
    return texel;
}

LK_INLINE uint64_t lk_pack_texel(lk_texel texel) {
#if defined(__F16C__) && !defined(__CUDACC__)
    return (uint64_t)_mm_cvtsi128_si64(_mm_cvtps_ph(_mm_loadu_ps(texel.v), 0));
#else
    return lk_pack_halves(texel.v[0], texel.v[1]) | (uint64_t)lk_pack_halves(texel.v[2], texel.v[3])
                                                        << 32;
#endif
}

/* Of a plane that, if packed, is float16 with 2 or 4 channels. */
LK_INLINE lk_texel lk_read_texel(const lk_image *image, int x, int y, int channels, bool packed) {
    if (!packed) {
        lk_texel texel = {{0}};
        LK_UNROLL
        for (int c = 0; c < channels; c++) {
            const int64_t at = lk_image_offset(image, x, y, c);
            texel.v[c] = image->dtype == LK_FLOAT32
                             ? ((const float *)image->data)[at]
                             : lk_half_to_float(((const uint16_t *)image->data)[at]);
        }
        return texel;
    }
    const int at = y * (int)(image->row_stride >> channels / 2) + x;
    return lk_unpack_texel(channels == 4 ? ((const uint64_t *)image->data)[at]
                                         : ((const uint32_t *)image->data)[at],
                           channels);
}

LK_INLINE float lk_read_depth(const lk_image *image, int x, int y, bool packed) {
    return packed ? ((const float *)image->data)[y * (int)image->row_stride + x]
                  : lk_image_read(image, x, y, 0);
}

LK_INLINE int lk_clamp_index(int index, int size) {
    return lk_min(lk_max(index, 0), size - 1);
}

/* The two pixels around a position on one axis, and the second's weight. */
typedef struct {
    int first, second;
    float weight;
} lk_taps;

/* The position is `offset` from the centre of pixel `base`. Kept apart, the two resolve as finely
   at the far edge of a frame as at the near one. Any offset is safe, NaN included. */
LK_INLINE lk_taps lk_taps_at(int base, float offset, int size) {
    lk_taps taps;
    taps.first =
        base + lk_floor(lk_clamp(offset, (float)-base, (float)(size - 1 - base)), &taps.weight);
    taps.second = lk_min(taps.first + 1, size - 1);
    return taps;
}

typedef struct {
    lk_taps x, y;
} lk_footprint;

/* Corners count along x first. */
LK_INLINE float lk_corner_weight(lk_footprint at, int corner) {
    return (corner & 1 ? at.x.weight : 1.0f - at.x.weight) *
           (corner & 2 ? at.y.weight : 1.0f - at.y.weight);
}

LK_INLINE int lk_corner_x(lk_footprint at, int corner) {
    return corner & 1 ? at.x.second : at.x.first;
}

LK_INLINE int lk_corner_y(lk_footprint at, int corner) {
    return corner & 2 ? at.y.second : at.y.first;
}

LK_INLINE lk_texel lk_add_texel(lk_texel sum, float weight, lk_texel texel) {
    for (int c = 0; c < 4; c++) {
        sum.v[c] = lk_fma(weight, texel.v[c], sum.v[c]);
    }
    return sum;
}

LK_INLINE lk_texel lk_bilinear(const lk_image *image, lk_footprint at, int channels, bool packed) {
    lk_texel sum = {{0}};
    LK_UNROLL
    for (int corner = 0; corner < 4; corner++) {
        const lk_texel texel = lk_read_texel(image, lk_corner_x(at, corner),
                                             lk_corner_y(at, corner), channels, packed);
        sum = lk_add_texel(sum, lk_corner_weight(at, corner), texel);
    }
    return sum;
}

#endif
