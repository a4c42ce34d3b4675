/* An output pixel of the upscaler, in four steps: lk_gather_around reads, lk_filter_inputs feeds
   the perceptron, lk_blend applies its outputs, and lk_store_pixel writes. The middle two touch no
   memory, so a CPU vectorises them. `ldr` is a compile-time constant. */
#ifndef LK_UPSCALER_BLEND_H
#define LK_UPSCALER_BLEND_H

#include "upscaler/resampling.h"

#define LK_MOST_WEIGHT 8.0f

/* What is gathered. Taps and sides count from the pixel's far side to its near one. */
enum {
    LK_TAPS = 9,
    LK_OWN_TAP = 4,
    LK_AT_SAMPLES = 0,
    LK_AT_RESIDUALS = LK_AT_SAMPLES + 4 * LK_TAPS,
    LK_AT_PAST = LK_AT_RESIDUALS + 4 * LK_TAPS,
    LK_AT_SIDES = LK_AT_PAST + 4, /* two along x, and two along y */
    LK_AT_GUIDES = LK_AT_SIDES + 4 * 4,
    LK_AT_MOTION = LK_AT_GUIDES + LK_GUIDES + LK_STATES,
    LK_AT_DISTANCE = LK_AT_MOTION + 2,
    LK_AT_SIGN = LK_AT_DISTANCE + 2,
    LK_AT_WEIGHT = LK_AT_SIGN + 2,
    LK_AROUND,
};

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

/* What lk_blend gives. */
enum { LK_NEW_HISTORY = 0, LK_NEW_OUTPUT = 4, LK_NEW_WEIGHT = 8, LK_BLENDED };

LK_INLINE void lk_unpack_to(float *values, uint64_t halves) {
    const lk_texel texel = lk_unpack_texel(halves, 4);
    LK_UNROLL
    for (int c = 0; c < 4; c++) {
        values[c] = texel.v[c];
    }
}

LK_INLINE void lk_gather_around(const lk_upscale_args *args, int x, int y, float *around) {
    const lk_upscaler_buffers *from = &args->buffers;
    const lk_nearest column = lk_nearest_sample(args, x, 0), row = lk_nearest_sample(args, y, 1);
    int columns[3], rows[3];
    LK_UNROLL
    for (int i = 0; i < 3; i++) {
        columns[i] = lk_clamp_index(column.pixel + (i - 1) * column.side, args->size[0]);
        rows[i] = lk_clamp_index(row.pixel + (i - 1) * row.side, args->size[1]) * args->size[0];
    }
    LK_UNROLL
    for (int tap = 0; tap < LK_TAPS; tap++) {
        const int pixel = rows[tap / 3] + columns[tap % 3];
        lk_unpack_to(&around[LK_AT_SAMPLES + 4 * tap], from->samples[pixel]);
        lk_unpack_to(&around[LK_AT_RESIDUALS + 4 * tap],
                     ((const uint64_t *)from->residuals)[pixel]);
    }

    const int width = args->output_size[0], height = args->output_size[1];
    const uint64_t *warped = (const uint64_t *)from->warped;
    lk_unpack_to(&around[LK_AT_PAST], warped[y * width + x]);
    LK_UNROLL
    for (int i = 0; i < 2; i++) {
        const int beside = lk_clamp_index(x + (2 * i - 1) * column.side, width);
        const int above = lk_clamp_index(y + (2 * i - 1) * row.side, height);
        lk_unpack_to(&around[LK_AT_SIDES + 4 * i], warped[y * width + beside]);
        lk_unpack_to(&around[LK_AT_SIDES + 8 + 4 * i], warped[above * width + x]);
    }
    around[LK_AT_WEIGHT] = lk_half_to_float(((const uint16_t *)from->warped_weight)[y * width + x]);

    const int nearest = rows[1] + columns[1];
    const uint64_t *guides = lk_guides_of(args, column.pixel, row.pixel);
    lk_unpack_to(&around[LK_AT_GUIDES], guides[0]);
    lk_unpack_to(&around[LK_AT_GUIDES + 4], guides[1]);
    lk_unpack_to(&around[LK_AT_GUIDES + LK_GUIDES], from->state[nearest]);
    const lk_texel motion = lk_unpack_texel(lk_candidate_of(args, LK_CENTRE, nearest), 2);
    LK_UNROLL
    for (int i = 0; i < 2; i++) {
        around[LK_AT_MOTION + i] = motion.v[i];
        around[LK_AT_DISTANCE + i] = (i ? row : column).distance;
        around[LK_AT_SIGN + i] = (float)(i ? row : column).side;
    }
}

/* How much the warp has softened the history along an axis: 1 halfway between pixels. */
LK_INLINE float lk_softening(const float *around, int axis) {
    float fraction;
    lk_floor(around[LK_AT_MOTION + axis], &fraction);
    return 4.0f * fraction * (1.0f - fraction);
}

LK_INLINE void lk_filter_inputs(const lk_upscale_args *args, const float *around, bool ldr,
                                float *inputs) {
    const float gain = ldr ? 1.0f : LK_HISTORY_GAIN;
    const float *past = &around[LK_AT_PAST], *own = &around[LK_AT_SAMPLES + 4 * LK_OWN_TAP];
    const float level = lk_luma(past, ldr);
    LK_UNROLL
    for (int i = 0; i < LK_GUIDES + LK_STATES; i++) {
        inputs[i] = around[LK_AT_GUIDES + i];
    }
    float red = 0.0f, blue = 0.0f; /* the residuals' chroma */
    LK_UNROLL
    for (int tap = 0; tap < LK_TAPS; tap++) {
        const float *residual = &around[LK_AT_RESIDUALS + 4 * tap];
        inputs[12 + tap] = lk_squash(lk_luma(&around[LK_AT_SAMPLES + 4 * tap], ldr) - level);
        inputs[21 + tap] = residual[3];
        red += residual[0] - residual[1];
        blue += residual[2] - residual[1];
    }
    LK_UNROLL
    for (int side = 0; side < 4; side++) {
        inputs[30 + side] = lk_squash(lk_luma(&around[LK_AT_SIDES + 4 * side], ldr) - level);
    }
    inputs[34] = lk_squash(gain * (own[0] - past[0] - (own[1] - past[1])));
    inputs[35] = lk_squash(gain * (own[2] - past[2] - (own[1] - past[1])));
    inputs[36] = lk_squash(gain / LK_TAPS * (fabsf(red) + fabsf(blue)));
    inputs[37] = level - 0.5f;
    inputs[38] = lk_log2(around[LK_AT_WEIGHT] + 0.02f) * (1.0f / 3);

    const float dx = around[LK_AT_DISTANCE], dy = around[LK_AT_DISTANCE + 1];
    const float speed = fabsf(around[LK_AT_MOTION]) + fabsf(around[LK_AT_MOTION + 1]);
    inputs[39] = 4.0f * dx - 1.0f;
    inputs[40] = 4.0f * dy - 1.0f;
    inputs[41] =
        lk_larger(2.0f - 4.0f * lk_larger(dx * args->scale[0], dy * args->scale[1]), -2.0f);
    inputs[42] = 0.5f * around[LK_AT_SIGN];
    inputs[43] = 0.5f * around[LK_AT_SIGN + 1];
    inputs[44] = lk_softening(around, 0) + lk_softening(around, 1) - 1.0f;
    inputs[45] = lk_log2(1.0f + lk_clamp(speed, 0.0f, 63.0f)) * (1.0f / 3);
    inputs[46] = 2.0f * (args->inverse_scale[0] + args->inverse_scale[1]) - 2.0f;
    inputs[47] = ldr ? 1.0f : 0.0f;
}

/* The spatial estimate of one channel. */
LK_INLINE float lk_interpolate(const float *samples, const float *z) {
    const float own = samples[4 * LK_OWN_TAP];
    float sum = 0.0f;
    LK_UNROLL
    for (int tap = 0; tap < LK_TAPS; tap++) {
        sum = tap == LK_OWN_TAP ? sum : lk_fma(z[LK_TO_SPATIAL + tap], samples[4 * tap] - own, sum);
    }
    return lk_fma(0.25f, sum, own);
}

/* The weights were chosen for the colour, so alpha is kept within what this frame shows. */
LK_INLINE float lk_blend_alpha(const float *around, const float *z, float spatial_share,
                               float own_share) {
    const float *samples = &around[LK_AT_SAMPLES + 3];
    float least = samples[0], most = samples[0];
    LK_UNROLL
    for (int tap = 1; tap < LK_TAPS; tap++) {
        least = -lk_larger(-least, -samples[4 * tap]);
        most = lk_larger(most, samples[4 * tap]);
    }
    const float prior = lk_lerp(around[LK_AT_PAST + 3], lk_interpolate(samples, z), spatial_share);
    return lk_clamp(lk_lerp(prior, samples[4 * LK_OWN_TAP], own_share), least, most);
}

/* `z` is the perceptron's outputs. Whatever they are, the results are finite. */
LK_INLINE void lk_blend(const float *around, const float *z, float inverse_exposure, bool ldr,
                        float *blended) {
    const float spatial_weight = lk_sigmoid(z[LK_TO_SPATIAL_WEIGHT]) + 1e-4f;
    const float own_weight = lk_sigmoid(z[LK_TO_OWN_WEIGHT]);
    const float prior_weight =
        lk_fma(around[LK_AT_WEIGHT], lk_sigmoid(z[LK_TO_KEEP]), spatial_weight);
    const float spatial_share = spatial_weight * lk_inverse(prior_weight);
    const float own_share = own_weight * lk_inverse(prior_weight + own_weight);
    const float gate = 0.25f * lk_sigmoid(z[LK_TO_GATE]);
    const float brightest = ldr ? 1.0f : 2.3454857f / LK_HISTORY_GAIN;
    LK_UNROLL
    for (int c = 0; c < 3; c++) {
        const float past = around[LK_AT_PAST + c], own = around[LK_AT_SAMPLES + 4 * LK_OWN_TAP + c];
        float change = 0.0f;
        LK_UNROLL
        for (int tap = 0; tap < LK_TAPS; tap++) {
            change = lk_fma(z[LK_TO_RESIDUAL + tap], around[LK_AT_RESIDUALS + 4 * tap + c], change);
        }
        float corrected = lk_fma(gate, change, past);
        LK_UNROLL
        for (int axis = 0; axis < 2; axis++) {
            const float *sides = &around[LK_AT_SIDES + 8 * axis + c];
            const float strength = -0.125f * z[LK_TO_SHARPEN + axis] * lk_softening(around, axis);
            corrected = lk_fma(strength, lk_fma(-2.0f, past, sides[0] + sides[4]), corrected);
        }
        const float spatial = lk_interpolate(&around[LK_AT_SAMPLES + c], z);
        const float prior = lk_clamp(lk_lerp(corrected, spatial, spatial_share), 0.0f, brightest);

        /* The sample is added as light, so that a still pixel tends to its true mean. */
        const float light = lk_fma(own_share, lk_exp2(own * LK_OCTAVES_PER_UNIT),
                                   (1.0f - own_share) * lk_exp2(prior * LK_OCTAVES_PER_UNIT));
        const float stored = lk_log2(light) * (1.0f / LK_OCTAVES_PER_UNIT);
        const float linear = (light - 1.0f) * (0.01f * inverse_exposure);
        const float mixed = lk_lerp(prior, own, own_share);
        blended[LK_NEW_HISTORY + c] = lk_clamp(ldr ? mixed : stored, 0.0f, brightest);
        blended[LK_NEW_OUTPUT + c] = lk_clamp(ldr ? mixed : linear, 0.0f, ldr ? 1.0f : LK_HALF_MAX);
    }
    const float alpha = lk_blend_alpha(around, z, spatial_share, own_share);
    blended[LK_NEW_HISTORY + 3] = blended[LK_NEW_OUTPUT + 3] = alpha;
    blended[LK_NEW_WEIGHT] = lk_clamp(prior_weight + own_weight, 0.0f, LK_MOST_WEIGHT);
}

LK_INLINE void lk_store_pixel(const lk_upscale_args *args, int x, int y, const float *blended) {
    const int pixel = y * args->output_size[0] + x;
    lk_texel history, color;
    LK_UNROLL
    for (int c = 0; c < 4; c++) {
        history.v[c] = blended[LK_NEW_HISTORY + c];
        color.v[c] = blended[LK_NEW_OUTPUT + c];
    }
    args->buffers.history[pixel] = lk_pack_texel(history);
    args->buffers.weight[pixel] = lk_float_to_half(blended[LK_NEW_WEIGHT]);
    const uint64_t halves = lk_pack_texel(color);
    if (args->output_channels == 4 && lk_is_aligned(args->output, 8)) {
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
