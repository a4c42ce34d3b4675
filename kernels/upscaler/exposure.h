/* Automatic exposure. Row y belongs to band y mod LK_EXPOSURE_BANDS, and sums have a fixed order,
   so the result repeats bit for bit. */
#ifndef LK_UPSCALER_EXPOSURE_H
#define LK_UPSCALER_EXPOSURE_H

#include "upscaler/texels.h"

LK_INLINE int lk_band_count(const lk_exposure_args *args) {
    return lk_min(lk_max(args->height, 1), LK_EXPOSURE_BANDS);
}

LK_INLINE lk_luminance lk_merge_luminance(lk_luminance a, lk_luminance b) {
    const lk_luminance both = {a.sum + b.sum, a.count + b.count};
    return both;
}

/* Of every `step`th pixel of a row. `packed` is a compile-time constant. */
LK_INLINE lk_luminance lk_row_luminance(const lk_exposure_args *args, int y, int first, int step,
                                        bool packed) {
    double sum = 0;
    int count = 0;
    for (int x = first; x < args->width; x += step) {
        const lk_texel color = lk_read_texel(&args->color, x, y, packed ? 4 : 3, packed);
        const float luminance = 0.2126f * color.v[0] + 0.7152f * color.v[1] + 0.0722f * color.v[2];
        sum += lk_is_finite(luminance) ? lk_larger(luminance, 0.0f) : 0.0f;
        count += lk_is_finite(luminance);
    }
    const lk_luminance row = {sum, (double)count};
    return row;
}

LK_INLINE lk_luminance lk_band_luminance(const lk_exposure_args *args, int band, int first,
                                         int step) {
    lk_luminance total = {0, 0};
    for (int y = band; y < args->height; y += LK_EXPOSURE_BANDS) {
        total =
            lk_merge_luminance(total, args->packed ? lk_row_luminance(args, y, first, step, true)
                                                   : lk_row_luminance(args, y, first, step, false));
    }
    return total;
}

LK_INLINE float lk_exposure_of(lk_luminance total, float key) {
    const double darkest = 1e-4, mean = total.count > 0 ? total.sum / total.count : 0;
    return (float)(key / (mean > darkest ? mean : darkest));
}

#endif
