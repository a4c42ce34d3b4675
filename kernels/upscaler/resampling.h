/* Formulas of the upscaler's prepare and warp, and those that its later stages share. */
#ifndef LK_UPSCALER_RESAMPLING_H
#define LK_UPSCALER_RESAMPLING_H

#include "upscaler/math.h"
#include "upscaler/pipeline.h"

/* NaN may stay NaN. */
LK_INLINE float lk_sigmoid(float value) {
#ifdef __CUDA_ARCH__
    return lk_inverse(1.0f + lk_exp2(-1.44269504f * value));
#else
    return lk_inverse(1.0f + lk_exp2(lk_clamp(-1.44269504f * value, -50.0f, 50.0f)));
#endif
}

/* NaN gives a number. */
LK_INLINE float lk_tanh(float value) {
    return lk_fma(2.0f, lk_sigmoid(2.0f * lk_larger(value, -20.0f)), -1.0f);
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

LK_INLINE float lk_frame_exposure(const lk_upscale_args *args) {
    return args->ldr ? 1.0f : lk_usable_exposure(args->scalars.exposure, args->scalars.exposure_at);
}

LK_INLINE void lk_tick(const lk_upscale_args *args) {
    lk_clock *clock = args->buffers.clock;
    lk_moment now = lk_read_moment(&args->scalars);
    now.exposure = lk_frame_exposure(args);
    const bool reset = now.reset || clock->next_frame == 0;
    for (int i = 0; i < 2; i++) {
        clock->previous_jitter[i] = clock->jitter[i];
        clock->jitter[i] = lk_clamp(lk_finite_or_zero(now.jitter[i]), -1.0f, 1.0f);
    }
    const bool steady = reset || clock->exposure == now.exposure;
    clock->inverse_ratio = steady ? 1.0f : clock->exposure * lk_inverse(now.exposure);
    clock->exposure = now.exposure;
    clock->reset = reset;
    clock->frame = reset ? 0 : clock->next_frame;
    clock->next_frame = clock->frame % LK_NOISE_FRAMES + 1;
}

/* A pixel of the frame as it came. `packed` is a compile-time constant. */
LK_INLINE lk_texel lk_color_at(const lk_upscale_args *args, int x, int y, bool packed) {
    lk_texel color = lk_read_texel(&args->color, x, y, packed ? 4 : 3, packed);
    if (!packed) {
        color.v[3] = args->channels == 4 ? lk_image_read(&args->color, x, y, 3) : 1.0f;
    }
    return color;
}

/* These two prepare such a pixel, as float16. */
LK_INLINE uint64_t lk_exposed_color(lk_texel color, float exposure, bool ldr) {
    LK_UNROLL
    for (int c = 0; c < 3; c++) {
        color.v[c] = lk_prepared_color(color.v[c], exposure, ldr);
    }
    color.v[3] = lk_clamp(lk_finite_or_zero(color.v[3]), -LK_BRIGHTEST, LK_BRIGHTEST);
    return lk_pack_texel(color);
}

LK_INLINE uint32_t lk_bounded_motion(lk_texel motion) {
    return lk_pack_halves(lk_prepared_motion(motion.v[0]), lk_prepared_motion(motion.v[1]));
}

/* Gives embed packed planes, and a copy of the motion that it will overwrite. */
LK_INLINE void lk_prepare_pixel(const lk_upscale_args *args, int x, int y) {
    const lk_upscaler_buffers *to = &args->buffers;
    const int pixel = y * args->size[0] + x;
    const uint64_t color =
        lk_exposed_color(lk_color_at(args, x, y, false), lk_frame_exposure(args), args->ldr);
    const uint32_t motion = lk_bounded_motion(lk_read_texel(&args->motion, x, y, 2, false));
    const uint32_t previous = to->candidates[pixel];
    to->depth[pixel] = lk_read_depth(&args->depth, x, y, false);
    to->exposed[pixel] = color;
    to->motion[pixel] = motion;
    to->previous_motion[pixel] = previous;
    if (pixel == 0) {
        lk_tick(args);
    }
}

/* A pixel of the frame, in the history's units. */
LK_INLINE lk_texel lk_sample_of(lk_texel given, float exposure, bool ldr) {
    lk_texel color = lk_unpack_texel(lk_exposed_color(given, exposure, ldr), 4);
    for (int c = 0; c < 3 && !ldr; c++) {
        color.v[c] = lk_log2(lk_fma(100.0f, color.v[c], 1.0f)) * (1.0f / LK_OCTAVES_PER_UNIT);
    }
    return color;
}

/* Its own motion in output pixels, as embed rounds it. */
LK_INLINE lk_texel lk_own_motion(const lk_upscale_args *args, lk_texel given) {
    const lk_texel motion = lk_unpack_texel(lk_bounded_motion(given), 2);
    return lk_unpack_texel(
        lk_pack_halves(args->scale[0] * motion.v[0], args->scale[1] * motion.v[1]), 2);
}

/* An output pixel's nearest sample along one axis. */
typedef struct {
    int pixel, side; /* the output pixel lies on this side of it: -1 or 1 */
    float distance;  /* in render pixels */
} lk_nearest;

LK_INLINE lk_nearest lk_nearest_sample(const lk_upscale_args *args, float jitter, int output,
                                       int axis) {
    const float tie_break = 0.006f; /* the usual ratios and jitters put pixels right on borders */
    const float position = lk_fma((float)output + 0.5f, args->inverse_scale[axis], jitter);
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

/* Whether the history has anything `motion` away from output pixel `at`, along an axis. */
LK_INLINE bool lk_is_on_screen(const lk_upscale_args *args, int at, float motion, int axis) {
    const float from = (float)at + 0.5f + motion;
    return from >= 0 && from <= (float)args->output_size[axis];
}

/* A channel of the history, from the last frame's exposure to this one's. */
LK_INLINE float lk_expose_anew(float value, float inverse_ratio) {
    const float light = lk_exp2(value * LK_OCTAVES_PER_UNIT) - 1.0f;
    return lk_log2(lk_fma(light, lk_inverse(inverse_ratio), 1.0f)) * (1.0f / LK_OCTAVES_PER_UNIT);
}

/* There the history is fetched twice: along a sample's own motion, and the nearest surface's. */
LK_INLINE bool lk_is_silhouette(lk_texel own, lk_texel front) {
    return fabsf(own.v[0] - front.v[0]) + fabsf(own.v[1] - front.v[1]) > 0.2f;
}

LK_INLINE float lk_front_share(const lk_upscale_args *args, int x, int y) {
    return lk_sigmoid(lk_half_to_float(*(const uint16_t *)lk_guides_of(args, x, y)));
}

/* The output pixels around a sample, along an axis. */
LK_INLINE lk_taps lk_taps_around(const lk_upscale_args *args, float jitter, int sample, int axis) {
    const float place = (float)sample + 0.5f - jitter;
    return lk_taps_at(0, lk_fma(place, args->scale[axis], -0.5f), args->output_size[axis]);
}

#endif
