/* A position's features, in three steps: lk_locate finds where to read, lk_gather reads, and
   lk_finish applies the curves. Only the last has no scattered reads, so a CPU vectorises it. */
#ifndef LK_UPSCALER_MATH_H
#define LK_UPSCALER_MATH_H

#include "core/fp8.h"
#include "upscaler/texels.h"

#define LK_COMPRESS_PER_OCTAVE 0.10837080f /* 0.36 log10(2) */
#define LK_HISTORY_GAIN 2.45f
#define LK_OCTAVES_PER_UNIT (LK_HISTORY_GAIN / LK_COMPRESS_PER_OCTAVE) /* of the history */
#define LK_TOKEN_LIMIT 6.2831853f
#define LK_BRIGHTEST 32752.0f
#define LK_BRIGHTEST_COMPRESSED 2.3454857f

/* Render pixels: off any screen, and within float16 at a ratio of 3. */
#define LK_FARTHEST_MOTION 20000.0f

/* The order of features here. Those that lk_gather gives have the same places, and then flags. */
enum {
    LK_AT_COLOR = 0,
    LK_AT_HISTORY = 3,
    LK_AT_CHANGE = 15,
    LK_AT_STATE = 16,
    LK_AT_USABLE = LK_FEATURES,
    LK_HISTORIES = 4,
    LK_GATHERED = LK_AT_USABLE + LK_HISTORIES,
};

LK_INLINE int lk_slot_of(int feature) {
    const int index = feature % LK_AT_STATE;
    return index / 2 * 4 + index % 2 + (feature < LK_AT_STATE ? 0 : 2);
}

/* The scalars of this frame, wherever they were. */
typedef struct {
    float jitter[2], jitter_change[2]; /* j, and the previous one less j */
    float exposure, exposure_ratio;
    bool reset;
    int noise_frame;
} lk_moment;

/* The clamp keeps the ratio of two, times the brightest history, within float32. */
LK_INLINE float lk_usable_exposure(float value, const float *at) {
    const float exposure = at ? *at : value;
    return exposure > 0.0f && exposure < INFINITY ? lk_clamp(exposure, 1e-12f, 1e12f) : 1.0f;
}

LK_INLINE lk_moment lk_read_moment(const lk_frame_scalars *scalars) {
    lk_moment now;
    for (int i = 0; i < 2; i++) {
        const float *previous = scalars->previous_jitter_at;
        now.jitter[i] = scalars->jitter_at ? scalars->jitter_at[i] : scalars->jitter[i];
        now.jitter_change[i] =
            (previous ? previous[i] : scalars->previous_jitter[i]) - now.jitter[i];
    }
    now.exposure = lk_usable_exposure(scalars->exposure, scalars->exposure_at);
    const float before =
        lk_usable_exposure(scalars->previous_exposure, scalars->previous_exposure_at);
    now.exposure_ratio = now.exposure * lk_inverse(before);
    now.reset = scalars->reset;
    for (int i = 0; i < (int)sizeof(int64_t) && i < scalars->reset_bytes; i++) {
        now.reset |= scalars->reset_at[i] != 0;
    }
    now.noise_frame = (scalars->frame_at ? *scalars->frame_at : scalars->frame) % LK_NOISE_FRAMES;
    return now;
}

LK_INLINE uint16_t lk_noise_of(const uint16_t *noise, const lk_moment *now, int x, int y) {
    const int row = now->noise_frame * LK_NOISE_SIDE + (y & (LK_NOISE_SIDE - 1));
    return noise[row * LK_NOISE_SIDE + (x & (LK_NOISE_SIDE - 1))];
}

/* A position's pixel p and its motion candidates A, B and C, each as (x, y). */
typedef struct {
    int pixel[2];
    float candidates[3][2];
} lk_position;

enum { LK_NEAREST, LK_FARTHEST, LK_CENTRE };

LK_INLINE float lk_finite_or_zero(float value) {
    return lk_is_finite(value) ? value : 0.0f;
}

/* These two leave nothing in a frame that could spoil the upscaler's history. */
LK_INLINE float lk_prepared_color(float value, float exposure, bool ldr) {
    return lk_clamp(lk_finite_or_zero(value) * exposure, 0.0f, ldr ? 1.0f : LK_BRIGHTEST);
}

LK_INLINE float lk_prepared_motion(float value) {
    return lk_clamp(value, -LK_FARTHEST_MOTION, LK_FARTHEST_MOTION);
}

LK_INLINE float lk_in_output_pixels(const lk_frame_axis *axis, float motion) {
    return axis->motion_scale * (motion + axis->motion_offset);
}

LK_INLINE lk_position lk_locate(const lk_frame_inputs *inputs, int x, int y, bool packed) {
    const int width = inputs->axes[0].size, height = inputs->axes[1].size;
    lk_position at;
    at.pixel[0] = x < width ? x : 2 * width - x - 2;
    at.pixel[1] = y < height ? y : 2 * height - y - 2;

    /* Pixels are carried as y << 16 | x. */
    int columns[3], rows[3];
    LK_UNROLL
    for (int i = 0; i < 3; i++) {
        columns[i] = lk_clamp_index(at.pixel[0] + i - 1, width);
        rows[i] = lk_clamp_index(at.pixel[1] + i - 1, height);
    }
    const int centre = rows[1] << 16 | columns[1];
    float least = lk_read_depth(&inputs->depth, columns[1], rows[1], packed), most = least;
    int least_at = centre, most_at = centre;
    LK_UNROLL
    for (int i = 0; i < 9; i++) {
        if (i != 4) {
            const float depth = lk_read_depth(&inputs->depth, columns[i % 3], rows[i / 3], packed);
            const int here = rows[i / 3] << 16 | columns[i % 3];
            least_at = depth < least ? here : least_at;
            most_at = depth > most ? here : most_at;
            least = depth < least ? depth : least;
            most = depth > most ? depth : most;
        }
    }
    const int chosen[3] = {inputs->reversed_depth ? most_at : least_at,
                           inputs->reversed_depth ? least_at : most_at, centre};
    LK_UNROLL
    for (int k = 0; k < 3; k++) {
        const lk_texel motion =
            lk_read_texel(&inputs->motion, chosen[k] & 0xffff, chosen[k] >> 16, 2, packed);
        for (int i = 0; i < 2; i++) {
            const float value =
                inputs->raw_exposure ? lk_prepared_motion(motion.v[i]) : motion.v[i];
            at.candidates[k][i] = lk_in_output_pixels(&inputs->axes[i], value);
        }
    }
    return at;
}

/* History colour `k` is sought along this motion, from this far into the pixel. */
LK_INLINE float lk_history_motion(const lk_position *at, int k, int i) {
    return at->candidates[k == 0 ? LK_NEAREST : k == 2 ? LK_FARTHEST : LK_CENTRE][i];
}

LK_INLINE float lk_history_start(const lk_moment *now, int k, int i) {
    return k == 3 ? 0.5f : 0.5f - now->jitter[i];
}

/* Where it is read on one axis, as for lk_taps_at. */
LK_INLINE float lk_history_offset(const lk_frame_inputs *inputs, const lk_moment *now,
                                  const lk_position *at, int k, int i, int *base) {
    const lk_frame_axis *axis = &inputs->axes[i];
    const int pixel = at->pixel[i];
    /* The pixel's corner in the history, as a whole number and an exact remainder. */
    *base = lk_round((float)pixel * axis->history_per_pixel);
    const float rest =
        (float)(pixel * axis->history_size - *base * axis->size) * axis->inverse_size;
    const float still = rest + lk_fma(lk_history_start(now, k, i), axis->history_per_pixel, -0.5f);
    return lk_fma(lk_history_motion(at, k, i), axis->history_per_output_pixel, still);
}

/* Clears `inside` if that is beyond the output. */
LK_INLINE lk_taps lk_history_taps(const lk_frame_inputs *inputs, const lk_moment *now,
                                  const lk_position *at, int k, int i, bool *inside) {
    const lk_frame_axis *axis = &inputs->axes[i];
    const float motion = lk_history_motion(at, k, i), within = lk_history_start(now, k, i);
    const int pixel = at->pixel[i];
    /* Each edge is measured from itself, so that a position right on it is inside at any scale. */
    const float from_start = (float)pixel + within, from_end = (float)(pixel - axis->size) + within;
    *inside &= (from_start * axis->scale >= -motion) & (from_end * axis->scale <= -motion);
    int base;
    const float offset = lk_history_offset(inputs, now, at, k, i, &base);
    return lk_taps_at(base, offset, axis->history_size);
}

LK_INLINE lk_footprint lk_history_footprint(const lk_frame_inputs *inputs, const lk_moment *now,
                                            const lk_position *at, int k, bool *inside) {
    lk_footprint footprint;
    *inside = !now->reset;
    footprint.x = lk_history_taps(inputs, now, at, k, 0, inside);
    footprint.y = lk_history_taps(inputs, now, at, k, 1, inside);
    return footprint;
}

/* Where the last frame's render pixels hold this position: for its state and its motion. */
LK_INLINE float lk_previous_offset(const lk_frame_inputs *inputs, const lk_moment *now,
                                   const lk_position *at, int i) {
    return lk_fma(at->candidates[LK_NEAREST][i], inputs->axes[i].inverse_scale,
                  now->jitter_change[i]);
}

LK_INLINE lk_footprint lk_previous_footprint(const lk_frame_inputs *inputs, const lk_moment *now,
                                             const lk_position *at) {
    lk_taps taps[2];
    LK_UNROLL
    for (int i = 0; i < 2; i++) {
        taps[i] =
            lk_taps_at(at->pixel[i], lk_previous_offset(inputs, now, at, i), inputs->axes[i].size);
    }
    const lk_footprint footprint = {taps[0], taps[1]};
    return footprint;
}

LK_INLINE float lk_squared_change(const lk_frame_inputs *inputs, const lk_position *at,
                                  lk_texel previous) {
    const float dx = (at->candidates[LK_NEAREST][0] - previous.v[0]) * inputs->axes[0].change_scale;
    const float dy = (at->candidates[LK_NEAREST][1] - previous.v[1]) * inputs->axes[1].change_scale;
    return lk_fma(dx, dx, dy * dy);
}

/* The motion change is gathered as |d|². A reset reads like any frame and flags nothing as usable,
   so that no branch stands between the reads. */
LK_INLINE void lk_gather(const lk_frame_inputs *inputs, const lk_moment *now, const lk_position *at,
                         bool packed, float *gathered) {
    const lk_texel color =
        lk_read_texel(&inputs->color, lk_max(at->pixel[0], 0), lk_max(at->pixel[1], 0), 4, packed);
    LK_UNROLL
    for (int c = 0; c < 3; c++) {
        gathered[LK_AT_COLOR + c] = color.v[c];
    }
    LK_UNROLL
    for (int k = 0; k < LK_HISTORIES; k++) {
        bool inside;
        const lk_footprint footprint = lk_history_footprint(inputs, now, at, k, &inside);
        const lk_texel history = lk_bilinear(&inputs->history, footprint, 4, packed);
        gathered[LK_AT_USABLE + k] = inside ? 1.0f : 0.0f;
        for (int c = 0; c < 3; c++) {
            gathered[LK_AT_HISTORY + 3 * k + c] = history.v[c];
        }
    }
    const lk_footprint footprint = lk_previous_footprint(inputs, now, at);
    const lk_texel state = lk_bilinear(&inputs->state, footprint, 4, packed);
    const lk_texel motion = lk_bilinear(&inputs->previous_motion, footprint, 2, packed);
    for (int c = 0; c < 4; c++) {
        gathered[LK_AT_STATE + c] = state.v[c];
    }
    gathered[LK_AT_CHANGE] = now->reset ? 0.0f : lk_squared_change(inputs, at, motion);
}

LK_INLINE float lk_compress(float value) {
    const float raised = lk_fma(100.0f, value, 1.0f);
    return LK_COMPRESS_PER_OCTAVE * lk_log2(lk_clamp_keeping_nan(raised, 1e-4f, INFINITY));
}

#define LK_LEAST_HISTORY (1e-4f / LK_HISTORY_GAIN)
#define LK_MOST_HISTORY (3.0f / LK_HISTORY_GAIN)

/* 1 + 100 expand(2.45 history) */
LK_INLINE float lk_history_power(float history) {
    return lk_exp2(lk_clamp_keeping_nan(history, LK_LEAST_HISTORY, LK_MOST_HISTORY) *
                   LK_OCTAVES_PER_UNIT);
}

/* Expands a history value, exposes it anew and compresses it. The factors of 100 cancel, and so do
   the curves if the exposure is `steady`. */
LK_INLINE float lk_history_feature(float history, float exposure_ratio, bool ldr, bool steady) {
    if (ldr || steady) {
        return ldr ? history : lk_clamp_keeping_nan(LK_HISTORY_GAIN * history, 1e-4f, 3.0f);
    }
    const float exposed = lk_fma(exposure_ratio, lk_history_power(history), 1.0f - exposure_ratio);
    return LK_COMPRESS_PER_OCTAVE * lk_log2(exposed);
}

LK_INLINE float lk_history_slope(float history, float exposure_ratio, bool ldr) {
    if (ldr) {
        return lk_is_finite(history) ? 1.0f : 0.0f;
    }
    const float power = lk_history_power(history);
    const float slope = exposure_ratio * power / lk_fma(exposure_ratio, power - 1.0f, 1.0f);
    return history >= LK_LEAST_HISTORY && history <= LK_MOST_HISTORY ? LK_HISTORY_GAIN * slope
                                                                     : 0.0f;
}

/* Features that are not finite are left for the caller to zero. `ldr` and `steady` are compile-time
   constants, and the latter may be set if the exposures' ratio is 1. */
LK_INLINE void lk_finish(const float *gathered, const lk_moment *now, float change_gain, bool ldr,
                         bool steady, float *features) {
    const float brightest = ldr ? LK_BRIGHTEST : LK_BRIGHTEST_COMPRESSED;
    LK_UNROLL
    for (int c = 0; c < 3; c++) {
        const float exposed = gathered[LK_AT_COLOR + c] * (ldr ? 1.0f : now->exposure);
        const float own = ldr ? exposed : lk_compress(exposed);
        const float capped = own < brightest ? own : brightest;
        features[LK_AT_COLOR + c] = lk_is_finite(exposed) ? capped : 0.0f;
        LK_UNROLL
        for (int k = 0; k < LK_HISTORIES; k++) {
            const int i = LK_AT_HISTORY + 3 * k + c;
            const float past = lk_history_feature(gathered[i], now->exposure_ratio, ldr, steady);
            features[i] = gathered[LK_AT_USABLE + k] != 0.0f ? past : own;
        }
    }
    LK_UNROLL
    for (int i = LK_AT_STATE; i < LK_FEATURES; i++) {
        features[i] = gathered[LK_AT_USABLE] != 0.0f ? gathered[i] : 0.0f;
    }
    const float change = lk_sqrt(gathered[LK_AT_CHANGE]);
    features[LK_AT_CHANGE] = change_gain * 0.69314718f * lk_log2(1.0f + change);
}

/* The offset of a token's `channel`. */
LK_INLINE int64_t lk_token_offset(const lk_embed_args *args, int column, int row, int channel) {
    const int columns = args->inputs.axes[0].padded_size / 2, half = LK_TOKEN_CHANNELS / 2;
    const int token = row * columns + column,
              tokens = columns * (args->inputs.axes[1].padded_size / 2);
    return args->planar ? (int64_t)(channel / half * tokens + token) * half + channel % half
                        : (int64_t)token * LK_TOKEN_CHANNELS + channel;
}

#endif
