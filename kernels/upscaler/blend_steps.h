/* An output pixel on the CPU, in four steps: lk_gather_around reads, lk_filter_inputs feeds
   the perceptron, lk_blend applies its outputs, and lk_store_pixel writes. The middle two touch no
   memory, so they vectorise. `ldr` is a compile-time constant. */
#ifndef LK_UPSCALER_BLEND_STEPS_H
#define LK_UPSCALER_BLEND_STEPS_H

#include "upscaler/blend.h"

/* What is gathered. Taps and sides count from the pixel's far side to its near one. */
enum {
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
    const float *jitter = args->buffers.clock->jitter;
    const lk_nearest column = lk_nearest_sample(args, jitter[0], x, 0),
                     row = lk_nearest_sample(args, jitter[1], y, 1);
    int columns[3], rows[3];
    LK_UNROLL
    for (int i = 0; i < 3; i++) {
        columns[i] = lk_clamp_index(column.pixel + (i - 1) * column.side, args->size[0]);
        rows[i] = lk_clamp_index(row.pixel + (i - 1) * row.side, args->size[1]) * args->size[0];
    }
    LK_UNROLL
    for (int tap = 0; tap < LK_TAPS; tap++) {
        const int pixel = rows[tap / 3] + columns[tap % 3];
        lk_unpack_to(&around[LK_AT_SAMPLES + 4 * tap], from->cpu.samples[pixel]);
        lk_unpack_to(&around[LK_AT_RESIDUALS + 4 * tap], from->cpu.residuals[pixel]);
    }

    const int width = args->output_size[0], height = args->output_size[1];
    const uint64_t *warped = from->cpu.warped;
    lk_unpack_to(&around[LK_AT_PAST], warped[y * width + x]);
    LK_UNROLL
    for (int i = 0; i < 2; i++) {
        const int beside = lk_clamp_index(x + (2 * i - 1) * column.side, width);
        const int above = lk_clamp_index(y + (2 * i - 1) * row.side, height);
        lk_unpack_to(&around[LK_AT_SIDES + 4 * i], warped[y * width + beside]);
        lk_unpack_to(&around[LK_AT_SIDES + 8 + 4 * i], warped[above * width + x]);
    }
    around[LK_AT_WEIGHT] = lk_half_to_float(from->warped_weight[y * width + x]);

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
    inputs[36] = lk_chroma_feature(red, blue, ldr);
    inputs[37] = level - 0.5f;
    inputs[38] = lk_weight_feature(around[LK_AT_WEIGHT]);

    const float *distance = &around[LK_AT_DISTANCE], *motion = &around[LK_AT_MOTION];
    inputs[39] = lk_distance_feature(distance[0]);
    inputs[40] = lk_distance_feature(distance[1]);
    inputs[41] = -lk_larger(-lk_closeness_feature(distance[0], args->scale[0]),
                            -lk_closeness_feature(distance[1], args->scale[1]));
    inputs[42] = 0.5f * around[LK_AT_SIGN];
    inputs[43] = 0.5f * around[LK_AT_SIGN + 1];
    inputs[44] = lk_softening(motion[0]) + lk_softening(motion[1]) - 1.0f;
    inputs[45] = lk_speed_feature(motion[0], motion[1]);
    inputs[46] = lk_ratio_feature(args);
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

LK_INLINE float lk_blend_alpha(const float *around, const float *z, lk_shares shares) {
    const float *samples = &around[LK_AT_SAMPLES + 3];
    float least = samples[0], most = samples[0];
    LK_UNROLL
    for (int tap = 1; tap < LK_TAPS; tap++) {
        least = -lk_larger(-least, -samples[4 * tap]);
        most = lk_larger(most, samples[4 * tap]);
    }
    const float alpha = lk_mix_alpha(around[LK_AT_PAST + 3], lk_interpolate(samples, z),
                                     samples[4 * LK_OWN_TAP], shares);
    return lk_clamp(alpha, least, most);
}

/* `z` is the perceptron's outputs. Whatever they are, the results are finite. */
LK_INLINE void lk_blend(const float *around, const float *z, float inverse_exposure, bool ldr,
                        float *blended) {
    const lk_shares shares = lk_shares_of(&z[LK_TO_GATE], around[LK_AT_WEIGHT]);
    LK_UNROLL
    for (int c = 0; c < 3; c++) {
        const float past = around[LK_AT_PAST + c], own = around[LK_AT_SAMPLES + 4 * LK_OWN_TAP + c];
        float change = 0.0f;
        LK_UNROLL
        for (int tap = 0; tap < LK_TAPS; tap++) {
            change = lk_fma(z[LK_TO_RESIDUAL + tap], around[LK_AT_RESIDUALS + 4 * tap + c], change);
        }
        float corrected = lk_fma(shares.gate, change, past);
        LK_UNROLL
        for (int axis = 0; axis < 2; axis++) {
            const float *sides = &around[LK_AT_SIDES + 8 * axis + c];
            const float strength =
                -0.125f * z[LK_TO_SHARPEN + axis] * lk_softening(around[LK_AT_MOTION + axis]);
            corrected = lk_fma(strength, lk_fma(-2.0f, past, sides[0] + sides[4]), corrected);
        }
        lk_mix_color(corrected, lk_interpolate(&around[LK_AT_SAMPLES + c], z), own, shares,
                     inverse_exposure, ldr, &blended[LK_NEW_HISTORY + c],
                     &blended[LK_NEW_OUTPUT + c]);
    }
    blended[LK_NEW_HISTORY + 3] = blended[LK_NEW_OUTPUT + 3] = lk_blend_alpha(around, z, shares);
    blended[LK_NEW_WEIGHT] = shares.new_weight;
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
    lk_write_output(args, pixel, lk_pack_texel(color), args->packed);
}

#endif
