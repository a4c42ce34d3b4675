/* Element types, and strided [H, W, C] images whose integers stand for fractions of their range. */
#ifndef LK_CORE_IMAGE_H
#define LK_CORE_IMAGE_H

#include "core/scalar.h"

typedef enum {
    LK_BOOL,
    LK_UINT8,
    LK_INT8,
    LK_UINT16,
    LK_INT32,
    LK_INT64,
    LK_FLOAT16,
    LK_FLOAT32,
    LK_FLOAT64,
    LK_BFLOAT16,
    LK_E4M3,
    LK_DTYPE_COUNT
} lk_dtype;

typedef struct {
    void *data;     /* NULL where an optional image is absent */
    lk_dtype dtype; /* LK_UINT8, LK_UINT16, LK_FLOAT16 or LK_FLOAT32 */
    int64_t row_stride, texel_stride, channel_stride; /* in elements; any sign */
} lk_image;

LK_INLINE int lk_sample_bytes(lk_dtype dtype) {
    return dtype == LK_UINT8 ? 1 : dtype == LK_FLOAT32 ? 4 : 2;
}

LK_INLINE int64_t lk_image_offset(const lk_image *image, int x, int y, int channel) {
    return y * image->row_stride + x * image->texel_stride + channel * image->channel_stride;
}

/* Loading is apart from converting so that a GPU thread need not wait for the value. */
LK_INLINE uint32_t lk_load_sample(const void *data, lk_dtype dtype, int64_t offset) {
    if (dtype == LK_UINT8) {
        return ((const uint8_t *)data)[offset];
    }
    if (dtype == LK_FLOAT32) {
        return lk_float_bits(((const float *)data)[offset]);
    }
    return ((const uint16_t *)data)[offset];
}

LK_INLINE void lk_store_sample(void *data, lk_dtype dtype, int64_t offset, uint32_t bits) {
    if (dtype == LK_UINT8) {
        ((uint8_t *)data)[offset] = (uint8_t)bits;
    } else if (dtype == LK_FLOAT32) {
        ((float *)data)[offset] = lk_bits_float(bits);
    } else {
        ((uint16_t *)data)[offset] = (uint16_t)bits;
    }
}

LK_INLINE float lk_sample_to_float(lk_dtype dtype, uint32_t bits) {
    if (dtype == LK_FLOAT32) {
        return lk_bits_float(bits);
    }
    if (dtype == LK_FLOAT16) {
        return lk_half_to_float((uint16_t)bits);
    }
    const float unit = dtype == LK_UINT8 ? 1.0f / 255.0f : 1.0f / 65535.0f;
#ifdef __CUDA_ARCH__
    return __fmul_rn((float)bits, unit); /* never contracted: equal samples must differ by 0 */
#else
    return (float)(int32_t)bits * unit;
#endif
}

/* The nearest value to `value` that lies in the range of `dtype`. */
LK_INLINE float lk_clamp_to_sample(lk_dtype dtype, float value) {
    if (dtype == LK_FLOAT32) {
        return value;
    }
    return dtype == LK_FLOAT16 ? lk_clamp(value, -LK_HALF_MAX, LK_HALF_MAX)
                               : lk_clamp(value, 0.0f, 1.0f);
}

/* Rounds to nearest even. `value` lies in the range of `dtype`. */
LK_INLINE uint32_t lk_float_to_sample(lk_dtype dtype, float value) {
    if (dtype == LK_FLOAT32) {
        return lk_float_bits(value);
    }
    if (dtype == LK_FLOAT16) {
        return lk_float_to_half(value);
    }
    return (uint32_t)lk_round(value * (dtype == LK_UINT8 ? 255.0f : 65535.0f));
}

LK_INLINE float lk_image_read(const lk_image *image, int x, int y, int channel) {
    const int64_t offset = lk_image_offset(image, x, y, channel);
    return lk_sample_to_float(image->dtype, lk_load_sample(image->data, image->dtype, offset));
}

#endif
