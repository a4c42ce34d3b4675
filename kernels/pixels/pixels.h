/* Frames between pixel formats. The canonical planes are formats too: colour is rgba16f, motion is
   rg16f, and depth and exposure are r32f. So decoding and encoding are one operation. */
#ifndef LK_PIXELS_H
#define LK_PIXELS_H

#include "core/dispatch.h"

/* python/lightkiln/pixels/formats.py lists the image formats in this order. */
typedef enum {
    LK_RGBA16F,
    LK_RGBA32F,
    LK_RGBA8,
    LK_BGRA8,
    LK_RGBA8_SRGB,
    LK_BGRA8_SRGB,
    LK_RGB10A2,
    LK_R11G11B10F,
    LK_RGB9E5,
    LK_RG16F,
    LK_RG32F,
    LK_RG16UNORM,
    LK_RG16SNORM,
    LK_R16F,
    LK_R32F,
    LK_R16UNORM,
    LK_DEPTH24,
    LK_IMAGE_FORMATS,
    LK_FP8 = LK_IMAGE_FORMATS,
    LK_FP8_DITHERED,
} lk_format;

LK_INLINE LK_CONSTEXPR int lk_format_bytes(lk_format format) {
    return format == LK_RGBA32F                         ? 16
           : format == LK_RGBA16F || format == LK_RG32F ? 8
           : format == LK_R16F || format == LK_R16UNORM ? 2
           : format >= LK_FP8                           ? 1
                                                        : 4;
}

/* The plane that an image format is encoded from. */
LK_INLINE lk_format lk_plane_of(lk_format format) {
    return format < LK_RG16F ? LK_RGBA16F : format < LK_R16F ? LK_RG16F : LK_R32F;
}

/* X(from, to) for each conversion that there is. Those between planes come twice. */
#define LK_CODEC(X, format, plane)                                                                 \
    X(format, LK_RGBA16F) X(format, LK_RG16F) X(format, LK_R32F) X(plane, format)
#define LK_FP8_CODEC(X, wide) X(LK_FP8, wide) X(wide, LK_FP8) X(wide, LK_FP8_DITHERED)
// clang-format off
#define LK_CONVERSIONS(X)                                                                          \
    LK_CODEC(X, LK_RGBA16F, LK_RGBA16F)    LK_CODEC(X, LK_RGBA32F, LK_RGBA16F)                     \
    LK_CODEC(X, LK_RGBA8, LK_RGBA16F)      LK_CODEC(X, LK_BGRA8, LK_RGBA16F)                       \
    LK_CODEC(X, LK_RGBA8_SRGB, LK_RGBA16F) LK_CODEC(X, LK_BGRA8_SRGB, LK_RGBA16F)                  \
    LK_CODEC(X, LK_RGB10A2, LK_RGBA16F)    LK_CODEC(X, LK_R11G11B10F, LK_RGBA16F)                  \
    LK_CODEC(X, LK_RGB9E5, LK_RGBA16F)                                                             \
    LK_CODEC(X, LK_RG16F, LK_RG16F)        LK_CODEC(X, LK_RG32F, LK_RG16F)                         \
    LK_CODEC(X, LK_RG16UNORM, LK_RG16F)    LK_CODEC(X, LK_RG16SNORM, LK_RG16F)                     \
    LK_CODEC(X, LK_R16F, LK_R32F)          LK_CODEC(X, LK_R32F, LK_R32F)                           \
    LK_CODEC(X, LK_R16UNORM, LK_R32F)      LK_CODEC(X, LK_DEPTH24, LK_R32F)                        \
    LK_FP8_CODEC(X, LK_R16F)               LK_FP8_CODEC(X, LK_R32F)
// clang-format on

enum { LK_MAX_FRAME_ROWS = 1 << 24 }; /* keeps the count of blocks within an int */

typedef struct {
    uint8_t *data; /* at any address, but a plane is aligned to its elements */
    int64_t pitch; /* bytes from one row to the next; any sign */
    lk_format format;
} lk_frame;

typedef struct {
    lk_frame from, to;
    int64_t width; /* neither size is 0 */
    int height;
    /* For LK_FP8_DITHERED, in one row: a value for each pixel, or NULL to draw them by `key`. */
    const uint16_t *noise;
    uint32_t key;
} lk_convert_args;

typedef struct {
    lk_frame color;
    int64_t width;
    int height;
    int64_t *counts; /* NaNs and infinities are added to these two */
} lk_nonfinite_args;

LK_DECLARE_KERNEL(lk_convert_pixels, lk_convert_args);
LK_DECLARE_KERNEL(lk_count_nonfinite, lk_nonfinite_args);

#endif
