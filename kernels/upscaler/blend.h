/* Formulas of the upscaler's last stage, for both devices. `ldr` is a compile-time constant. */
#ifndef LK_UPSCALER_BLEND_H
#define LK_UPSCALER_BLEND_H

#include "upscaler/resampling.h"

#define LK_MOST_WEIGHT 8.0f

/* Taps count from an output pixel's far side to its near one. */
enum { LK_TAPS = 9, LK_OWN_TAP = 4 };

/* The perceptron's outputs. */
enum {
    LK_TO_SPATIAL = 0,
    LK_TO_RESIDUAL = LK_TAPS,
    LK_TO_SHARPEN = 2 * LK_TAPS,
    LK_TO_GATE = LK_TO_SHARPEN + 2,
    LK_TO_KEEP,
    LK_TO_SPATIAL_WEIGHT,
    LK_TO_OWN_WEIGHT,
};

/* How much the warp has softened the history along an axis: 1 halfway between pixels. */
LK_INLINE float lk_softening(float motion) {
    float fraction;
    lk_floor(motion, &fraction);
    return 4.0f * fraction * (1.0f - fraction);
}

/* Inputs of the perceptron. */
LK_INLINE float lk_weight_feature(float weight) {
    return lk_log2(weight + 0.02f) * (1.0f / 3);
}

LK_INLINE float lk_distance_feature(float distance) {
    return 4.0f * distance - 1.0f;
}

/* The lesser of the two axes' is the input. */
LK_INLINE float lk_closeness_feature(float distance, float scale) {
    return lk_larger(2.0f - 4.0f * distance * scale, -2.0f);
}

LK_INLINE float lk_speed_feature(float across, float down) {
    return lk_log2(1.0f + lk_clamp(fabsf(across) + fabsf(down), 0.0f, 63.0f)) * (1.0f / 3);
}

LK_INLINE float lk_ratio_feature(const lk_upscale_args *args) {
    return 2.0f * (args->inverse_scale[0] + args->inverse_scale[1]) - 2.0f;
}

/* Of the sums, over the taps, of the residuals' red and blue less their green. */
LK_INLINE float lk_chroma_feature(float red, float blue, bool ldr) {
    return lk_squash((ldr ? 1.0f : LK_HISTORY_GAIN) / LK_TAPS * (fabsf(red) + fabsf(blue)));
}

typedef struct {
    float spatial, own; /* the first within the prior, and the second against it */
    float gate, new_weight;
} lk_shares;

/* `z` is the perceptron's outputs from LK_TO_GATE on, and `weight` the past's. */
LK_INLINE lk_shares lk_shares_of(const float *z, float weight) {
    const float spatial_weight = lk_sigmoid(z[LK_TO_SPATIAL_WEIGHT - LK_TO_GATE]) + 1e-4f;
    const float own_weight = lk_sigmoid(z[LK_TO_OWN_WEIGHT - LK_TO_GATE]);
    const float prior_weight =
        lk_fma(weight, lk_sigmoid(z[LK_TO_KEEP - LK_TO_GATE]), spatial_weight);
    lk_shares shares;
    shares.spatial = spatial_weight * lk_inverse(prior_weight);
    shares.own = lk_clamp(own_weight * lk_inverse(prior_weight + own_weight), 0.0f, 1.0f);
    shares.gate = 0.25f * lk_sigmoid(z[0]);
    shares.new_weight = lk_clamp(prior_weight + own_weight, 0.0f, LK_MOST_WEIGHT);
    return shares;
}

/* One colour of the new history and of the output. Whatever it is given, both are finite. */
LK_INLINE void lk_mix_color(float corrected, float spatial, float own, lk_shares shares,
                            float inverse_exposure, bool ldr, float *history, float *output) {
    const float brightest = LK_BRIGHTEST_COMPRESSED / LK_HISTORY_GAIN;
    const float unit =
        lk_clamp(lk_lerp(corrected, spatial, shares.spatial), 0.0f, 1.0f); /* free on a GPU */
    const float prior = ldr ? unit : -lk_larger(-unit, -brightest);

    /* The sample is added as light, so that a still pixel tends to its true mean. */
    const float light = lk_fma(shares.own, lk_exp2(own * LK_OCTAVES_PER_UNIT),
                               (1.0f - shares.own) * lk_exp2(prior * LK_OCTAVES_PER_UNIT));
    const float stored = lk_log2(light) * (1.0f / LK_OCTAVES_PER_UNIT);
    const float linear = (light - 1.0f) * (0.01f * inverse_exposure);
    const float mixed = lk_lerp(prior, own, shares.own);
    *history = lk_clamp(ldr ? mixed : stored, 0.0f, 1.0f);
    *output = lk_clamp(ldr ? mixed : linear, 0.0f, ldr ? 1.0f : LK_HALF_MAX);
}

/* The weights were chosen for the colour, so the caller keeps this within the taps' range. */
LK_INLINE float lk_mix_alpha(float past, float spatial, float own, lk_shares shares) {
    return lk_lerp(lk_lerp(past, spatial, shares.spatial), own, shares.own);
}

/* `packed` is a compile-time constant. */
LK_INLINE void lk_write_output(const lk_upscale_args *args, int pixel, uint64_t halves,
                               bool packed) {
    if (packed) {
        ((uint64_t *)args->output)[pixel] = halves;
        return;
    }
    LK_UNROLL
    for (int c = 0; c < 4; c++) {
        if (c < args->output_channels) {
            args->output[pixel * args->output_channels + c] = (uint16_t)(halves >> 16 * c);
        }
    }
}

#endif
