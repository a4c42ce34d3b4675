/* A source made ready for training, texel by texel. It runs once, so it is written for brevity. */
#ifndef LK_TEXTURES_PREPARE_H
#define LK_TEXTURES_PREPARE_H

#include "textures/stages.h"

LK_INLINE float lk_mean_of_four(const lk_texture_prepare_args *job, int x, int y, int channel) {
    float values[4];
    bool equal = true;
    LK_UNROLL
    for (int i = 0; i < 4; i++) {
        values[i] =
            lk_limit_to_half(lk_image_read(&job->source, lk_min(2 * x + i % 2, job->width - 1),
                                           lk_min(2 * y + i / 2, job->height - 1), channel));
        equal &= values[i] == values[0];
    }
    /* Equal values skip the curves, whose rounding would turn a constant into another. */
    const bool srgb = !equal && (job->curves.srgb >> channel & 1);
    LK_UNROLL
    for (int i = 0; i < 4; i++) {
        values[i] = srgb ? lk_srgb_decode(values[i]) : values[i];
    }
    const float mean = 0.25f * ((values[0] + values[1]) + (values[2] + values[3]));
    if (srgb) {
        return lk_srgb_encode(mean);
    }
    /* A quarter of all integer means are ties, which must go to even and not by float32's error. */
    const lk_dtype dtype = job->source.dtype;
    const float white = dtype == LK_UINT8 ? 255.0f : 65535.0f;
    return dtype == LK_UINT8 || dtype == LK_UINT16
               ? (float)lk_round(0.25f * (float)lk_round(4.0f * white * mean)) / white
               : mean;
}

LK_INLINE void lk_prepare_texel(const lk_prepare_args *args, int index, lk_share share) {
    const lk_texture_prepare_args *job = &args->job;
    const int width = lk_max(job->width >> job->halve, 1), x = index % width, y = index / width;
    const lk_dtype dtype = job->out.dtype;
    int limited = 0;
    for (int c = share.first; c < job->channels; c += share.stride) {
        float value;
        if (job->halve) {
            value = lk_mean_of_four(job, x, y, c);
        } else {
            const float raw = lk_image_read(&job->source, x, y, c);
            value = lk_limit_to_half(raw);
            limited += value != raw;
            value = job->curves.hdr >> c & 1 ? lk_hdr_encode(value) : value;
        }
        lk_store_sample(job->out.data, dtype, (int64_t)index * job->channels + c,
                        lk_float_to_sample(dtype, lk_clamp_to_sample(dtype, value)));
    }
    if (limited > 0 && job->limited) {
        lk_atomic_count(job->limited, limited);
    }
}

// NOLINTNEXTLINE(misc-definitions-in-headers): each build includes this once
LK_ITEM_KERNEL(lk_prepare, lk_prepare_args, lk_prepare_texel, 4, 4096)

#endif
