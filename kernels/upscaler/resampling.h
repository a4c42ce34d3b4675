/* The upscaler's stages that treat each pixel on its own: prepare, warp and compare. Colours after
   `prepare` are in the history's units. */
#ifndef LK_UPSCALER_RESAMPLING_H
#define LK_UPSCALER_RESAMPLING_H

#include "upscaler/math.h"
#include "upscaler/pipeline.h"

#define LK_BRIGHTEST 32752.0f
#define LK_OCTAVES_PER_UNIT (LK_HISTORY_GAIN / LK_COMPRESS_PER_OCTAVE)

/* Render pixels: off any screen, and within float16 at a ratio of 3. */
#define LK_FARTHEST_MOTION 20000.0f

LK_INLINE float lk_sigmoid(float value) {
    return lk_inverse(1.0f + lk_exp2(lk_clamp(-1.44269504f * value, -50.0f, 50.0f)));
}

LK_INLINE float lk_tanh(float value) {
    return lk_fma(2.0f, lk_sigmoid(2.0f * value), -1.0f);
}

LK_INLINE float lk_lerp(float from, float to, float share) {
    return lk_fma(share, to - from, from);
}

/* Of a colour in the history's units; the result is as the input stage compresses. */
LK_INLINE float lk_luma(const float *color, bool ldr) {
    return (lk_fma(2.0f, color[1], color[0]) + color[2]) * (ldr ? 0.25f : 0.25f * LK_HISTORY_GAIN);
}

/* Linear near 0 and a square root beyond, so that faint and stark differences both tell. */
LK_INLINE float lk_squash(float difference) {
    return difference * lk_inverse_sqrt(lk_fma(0.25f, fabsf(difference), 0.005f));
}

LK_INLINE void lk_tick(lk_clock *clock, const lk_moment *now) {
    const bool reset = now->reset || clock->next_frame == 0;
    for (int i = 0; i < 2; i++) {
        clock->previous_jitter[i] = clock->jitter[i];
        clock->jitter[i] = lk_clamp(lk_finite_or_zero(now->jitter[i]), -1.0f, 1.0f);
    }
    const bool steady = reset || clock->exposure == now->exposure;
    clock->inverse_ratio = steady ? 1.0f : clock->exposure * lk_inverse(now->exposure);
    clock->exposure = now->exposure;
    clock->reset = reset;
    clock->frame = reset ? 0 : clock->next_frame;
    clock->next_frame = clock->frame % LK_NOISE_FRAMES + 1;
}

/* Gives the later stages packed planes, with nothing in them that could spoil the history. */
LK_INLINE void lk_prepare_pixel(const lk_upscale_args *args, int x, int y) {
    const lk_upscaler_buffers *to = &args->buffers;
    const int pixel = y * args->size[0] + x;
    const float exposure =
        args->ldr ? 1.0f : lk_usable_exposure(args->scalars.exposure, args->scalars.exposure_at);
    lk_texel color = lk_read_texel(&args->color, x, y, 3, false);
    lk_texel motion = lk_read_texel(&args->motion, x, y, 2, false);
    const float depth = lk_read_depth(&args->depth, x, y, false);
    const float alpha = args->channels == 4 ? lk_image_read(&args->color, x, y, 3) : 1.0f;
    LK_UNROLL
    for (int c = 0; c < 3; c++) {
        const float exposed = lk_finite_or_zero(color.v[c]) * exposure;
        color.v[c] = lk_clamp(exposed, 0.0f, args->ldr ? 1.0f : LK_BRIGHTEST);
        motion.v[c] = lk_clamp(motion.v[c], -LK_FARTHEST_MOTION, LK_FARTHEST_MOTION);
    }
    color.v[3] = lk_clamp(lk_finite_or_zero(alpha), -LK_BRIGHTEST, LK_BRIGHTEST);
    to->samples[pixel] = lk_pack_texel(color);
    ((float *)to->depth)[pixel] = depth;
    ((uint32_t *)to->motion)[pixel] = lk_pack_halves(motion.v[0], motion.v[1]);
    if (pixel == 0) {
        lk_moment now = lk_read_moment(&args->scalars);
        now.exposure = exposure;
        lk_tick(to->clock, &now);
    }
}

LK_INLINE lk_texel lk_stored_sample(const lk_upscale_args *args, int pixel) {
    lk_texel color = lk_unpack_texel(args->buffers.samples[pixel], 4);
    for (int c = 0; c < 3 && !args->ldr; c++) {
        color.v[c] = lk_compress(color.v[c]) * (1.0f / LK_HISTORY_GAIN);
    }
    return color;
}

/* An output pixel's nearest sample along one axis. */
typedef struct {
    int pixel, side; /* the output pixel lies on this side of it: -1 or 1 */
    float distance;  /* in render pixels */
} lk_nearest;

LK_INLINE lk_nearest lk_nearest_sample(const lk_upscale_args *args, int output, int axis) {
    const float tie_break = 0.006f; /* the usual ratios and jitters put pixels right on borders */
    const float position =
        lk_fma((float)output + 0.5f, args->inverse_scale[axis], args->buffers.clock->jitter[axis]);
    float fraction;
    const int halves = lk_floor(lk_fma(2.0f, position, tie_break), &fraction);
    lk_nearest at;
    at.pixel = lk_clamp_index(halves >> 1, args->size[axis]);
    at.side = 2 * (halves & 1) - 1;
    at.distance = lk_clamp(fabsf(position - (float)at.pixel - 0.5f), 0.0f, 1.0f);
    return at;
}

/* Guides lie in the order of tokens, and of positions within each. */
LK_INLINE const uint64_t *lk_guides_of(const lk_upscale_args *args, int x, int y) {
    const int position = (y & ~1) * args->padded_size[0] + 2 * (x & ~1) + 2 * (y & 1) + (x & 1);
    return (const uint64_t *)args->buffers.guides + 2 * position;
}

LK_INLINE uint32_t lk_candidate_of(const lk_upscale_args *args, int candidate, int pixel) {
    return args->buffers.candidates[candidate * args->size[0] * args->size[1] + pixel];
}

/* Those of the natural cubic spline through six pixels. It keeps 98% of a wave four pixels long at
   worst, where Catmull-Rom keeps 88%, and the loss compounds from frame to frame. */
LK_INLINE void lk_spline_weights(float fraction, float *weights) {
    LK_UNROLL
    for (int i = 0; i < 2; i++) {
        const float t = i ? 1.0f - fraction : fraction;
        const float outer = lk_fma(lk_fma(1.0f / 11, t, -45.0f / 209), t, 26.0f / 209) * t;
        weights[i ? 5 : 0] = outer;
        weights[i ? 4 : 1] = -6.0f * outer;
        weights[i ? 3 : 2] =
            lk_fma(lk_fma(lk_fma(13.0f / 11, t, -453.0f / 209), t, -3.0f / 209), t, 1.0f);
    }
}

LK_INLINE lk_texel lk_add_texel(lk_texel sum, float weight, lk_texel texel) {
    for (int c = 0; c < 4; c++) {
        sum.v[c] = lk_fma(weight, texel.v[c], sum.v[c]);
    }
    return sum;
}

/* Of the 6x6 pixels from (left, top). `inside` is a compile-time constant. */
LK_INLINE lk_texel lk_spline(const lk_upscale_args *args, int left, int top, const float *across,
                             const float *down, bool inside) {
    const int width = args->output_size[0], height = args->output_size[1];
    lk_texel sum = {{0}};
    LK_UNROLL
    for (int j = 0; j < 6; j++) {
        const int y = inside ? top + j : lk_clamp_index(top + j, height);
        const uint64_t *row = &args->buffers.history[y * width + (inside ? left : 0)];
        lk_texel line = {{0}};
        LK_UNROLL
        for (int i = 0; i < 6; i++) {
            const uint64_t halves = row[inside ? i : lk_clamp_index(left + i, width)];
            line = lk_add_texel(line, across[i], lk_unpack_texel(halves, 4));
        }
        sum = lk_add_texel(sum, down[j], line);
    }
    return sum;
}

/* The history `motion` away from an output pixel, or else the render pixel `nearest`. */
LK_INLINE lk_texel lk_fetch(const lk_upscale_args *args, int x, int y, lk_texel motion, int nearest,
                            float *weight) {
    const lk_clock *clock = args->buffers.clock;
    const int width = args->output_size[0], height = args->output_size[1];
    const float from_x = (float)x + 0.5f + motion.v[0], from_y = (float)y + 0.5f + motion.v[1];
    *weight = 0.0f;
    if (clock->reset ||
        !(from_x >= 0 && from_x <= (float)width && from_y >= 0 && from_y <= (float)height)) {
        return lk_stored_sample(args, nearest);
    }
    lk_footprint at;
    const int left = x + lk_floor(motion.v[0], &at.x.weight) - 2;
    const int top = y + lk_floor(motion.v[1], &at.y.weight) - 2;
    at.x.first = lk_max(left + 2, 0);
    at.y.first = lk_max(top + 2, 0);
    at.x.second = lk_min(left + 3, width - 1);
    at.y.second = lk_min(top + 3, height - 1);
    LK_UNROLL
    for (int corner = 0; corner < 4; corner++) {
        const int pixel = lk_corner_y(at, corner) * width + lk_corner_x(at, corner);
        *weight += lk_corner_weight(at, corner) * lk_half_to_float(args->buffers.weight[pixel]);
    }

    float across[6], down[6];
    lk_spline_weights(at.x.weight, across);
    lk_spline_weights(at.y.weight, down);
    const bool inside = left >= 0 && top >= 0 && left + 6 <= width && top + 6 <= height;
    lk_texel color = inside ? lk_spline(args, left, top, across, down, true)
                            : lk_spline(args, left, top, across, down, false);
    for (int c = 0; c < 3; c++) {
        color.v[c] = lk_clamp(color.v[c], 0.0f, 1.0f);
    }
    for (int c = 0; c < 3 && clock->inverse_ratio != 1.0f; c++) {
        const float light = lk_exp2(color.v[c] * LK_OCTAVES_PER_UNIT) - 1.0f;
        const float exposed = lk_fma(light, lk_inverse(clock->inverse_ratio), 1.0f);
        color.v[c] = lk_log2(exposed) * (1.0f / LK_OCTAVES_PER_UNIT);
    }
    return color;
}

/* Brings the history to an output pixel. At a silhouette, the first guide weighs the motion of the
   nearest surface against the pixel's own. */
LK_INLINE void lk_warp_pixel(const lk_upscale_args *args, int x, int y) {
    const int column = lk_nearest_sample(args, x, 0).pixel,
              row = lk_nearest_sample(args, y, 1).pixel;
    const int nearest = row * args->size[0] + column;
    const lk_texel own = lk_unpack_texel(lk_candidate_of(args, LK_CENTRE, nearest), 2);
    const lk_texel front = lk_unpack_texel(lk_candidate_of(args, LK_NEAREST, nearest), 2);
    float weight;
    lk_texel color = lk_fetch(args, x, y, own, nearest, &weight);
    if (fabsf(own.v[0] - front.v[0]) + fabsf(own.v[1] - front.v[1]) > 0.2f) {
        const float share = lk_sigmoid(lk_unpack_texel(*lk_guides_of(args, column, row), 2).v[0]);
        float other_weight;
        const lk_texel other = lk_fetch(args, x, y, front, nearest, &other_weight);
        for (int c = 0; c < 4; c++) {
            color.v[c] = lk_lerp(color.v[c], other.v[c], share);
        }
        weight = lk_lerp(weight, other_weight, share);
    }
    const int pixel = y * args->output_size[0] + x;
    ((uint64_t *)args->buffers.warped)[pixel] = lk_pack_texel(color);
    ((uint16_t *)args->buffers.warped_weight)[pixel] = lk_float_to_half(weight);
}

/* A sample less the warped history at its place, with the feature of that in the fourth channel. */
LK_INLINE void lk_compare_pixel(const lk_upscale_args *args, int x, int y) {
    const lk_upscaler_buffers *buffers = &args->buffers;
    const int pixel = y * args->size[0] + x;
    lk_taps taps[2];
    LK_UNROLL
    for (int i = 0; i < 2; i++) {
        const float place = (float)(i ? y : x) + 0.5f - buffers->clock->jitter[i];
        taps[i] = lk_taps_at(0, lk_fma(place, args->scale[i], -0.5f), args->output_size[i]);
    }
    const lk_footprint footprint = {taps[0], taps[1]};
    const lk_image warped = {buffers->warped, LK_FLOAT16, 4 * args->output_size[0], 4, 1};
    const lk_texel sample = lk_stored_sample(args, pixel);
    lk_texel residual = lk_add_texel(sample, -1.0f, lk_bilinear(&warped, footprint, 4, true));
    residual.v[3] = lk_squash(lk_luma(residual.v, args->ldr));
    buffers->previous_motion[pixel] = lk_candidate_of(args, LK_NEAREST, pixel);
    buffers->samples[pixel] = lk_pack_texel(sample);
    ((uint64_t *)buffers->residuals)[pixel] = lk_pack_texel(residual);
}

#endif
