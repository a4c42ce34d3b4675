/* The formulas of neural textures, for both devices. */
#ifndef LK_TEXTURES_MATH_H
#define LK_TEXTURES_MATH_H

#include "core/fp8.h"
#include "core/random.h"
#include "textures/textures.h"

#define LK_LATENT_STEP 0.125f
#define LK_LATENT_LIMIT (7.5f * LK_LATENT_STEP)

LK_INLINE float lk_latent_value(int code) {
    return (float)code * LK_LATENT_STEP - LK_LATENT_LIMIT;
}

/* The values that codes of one width stand for. A narrow code k is as the 4-bit code 4k + 2. */
typedef struct {
    float low, high, step, inverse_step;
} lk_levels;

LK_INLINE lk_levels lk_levels_of(int bits) {
    const float low = lk_latent_value(bits == LK_NARROW_BITS ? 2 : 0);
    const float inverse_step = (float)(1 << (bits - 1));
    const float step = (float)(16 >> bits) * LK_LATENT_STEP;
    const lk_levels levels = {low, low + 2.0f - step, step, inverse_step};
    return levels;
}

/* The nearest one's, for a value between the lowest and the highest. */
LK_INLINE int lk_level_number(lk_levels levels, float value) {
    return lk_round((value - levels.low) * levels.inverse_step);
}

/* The nibble at which the codes of latents `index` and `index` + 1 start. */
LK_INLINE uint32_t lk_pair_nibble(lk_grid grid, int index) {
    return (uint32_t)(grid.bits == LK_NARROW_BITS ? index >> 1 : index - grid.saved);
}

/* The pair that starts at `nibble`, as a byte of two 4-bit codes. */
LK_INLINE uint32_t lk_code_pair(const uint8_t *codes, uint32_t nibble, int bits) {
    const uint32_t byte = codes[nibble / 2], narrow = byte >> nibble % 2 * 4 & 15;
    return bits == LK_NARROW_BITS ? ((narrow << 2 | narrow << 4) & 0xcc) | 0x22 : byte;
}

/* Index of a node's first latent. One past the last column or row wraps to the first; nodes
   further out serve only texels outside the image, so any node will do for them. */
LK_INLINE int lk_node_index(lk_grid grid, int column, int row) {
    const int node =
        (row < grid.rows ? row : 0) * grid.columns + (column < grid.columns ? column : 0);
    return grid.first + node * grid.features;
}

LK_INLINE float lk_bilinear_weight(float right, float down, int corner) {
    return (corner % 2 ? right : 1.0f - right) * (corner / 2 ? down : 1.0f - down);
}

/* The weight of `corner` at texel (x, y) of a coarse cell of 8. */
LK_INLINE float lk_coarse_tap(int x, int y, int corner) {
    return lk_bilinear_weight(((float)x + 0.5f) / LK_COARSE_CELL,
                              ((float)y + 0.5f) / LK_COARSE_CELL, corner);
}

LK_INLINE float lk_stored_weight(const void *weights, lk_dtype dtype, int index) {
    if (dtype == LK_INT8) {
        return (float)((const int8_t *)weights)[index];
    }
    if (dtype == LK_E4M3) {
        return lk_e4m3_to_float(((const uint8_t *)weights)[index]);
    }
    return lk_sample_to_float(dtype, lk_load_sample(weights, dtype, index));
}

LK_INLINE float lk_gate(float value) {
    return lk_clamp(value * (1.0f / 3.0f) + 0.5f, 0.0f, 1.0f);
}

LK_INLINE float lk_hard_gelu(float value) {
    return value * lk_gate(value);
}

LK_INLINE float lk_hard_gelu_slope(float value) {
    return lk_gate(value) + (fabsf(value) < 1.5f ? value * (1.0f / 3.0f) : 0.0f);
}

/* The range of one of the network's outputs, narrowed to what `dtype` holds. */
LK_INLINE lk_channel_range lk_range_of(const lk_texture *texture, int channel, lk_dtype dtype) {
    lk_channel_range range = {1.0f, 0.0f, -INFINITY, INFINITY};
    if (texture->ranges && channel < texture->channels) {
        range = texture->ranges[channel];
    }
    range.low = lk_clamp_to_sample(dtype, range.low);
    range.high = lk_clamp_to_sample(dtype, range.high);
    return range;
}

LK_INLINE float lk_channel_value(float output, lk_channel_range range) {
    const float finite = lk_is_finite(output) ? output : 0.0f;
    return lk_clamp(finite * range.scale + range.bias, range.low, range.high);
}

/* NaN gives 0. */
LK_INLINE float lk_limit_to_half(float value) {
    return value == value ? lk_clamp(value, -LK_HALF_MAX, LK_HALF_MAX) : 0.0f;
}

/* The HDR curve is linear below this value and logarithmic above. */
#define LK_HDR_KNEE 0.25f

LK_INLINE float lk_hdr_encode(float value) {
    return copysignf(lk_log2(1.0f + fabsf(value) / LK_HDR_KNEE), value);
}

LK_INLINE float lk_hdr_decode(float value) {
    const float magnitude = (lk_exp2(lk_clamp(fabsf(value), 0.0f, 20.0f)) - 1.0f) * LK_HDR_KNEE;
    return copysignf(lk_clamp(magnitude, 0.0f, LK_HALF_MAX), value);
}

/* For a positive base. */
LK_INLINE float lk_texture_power(float base, float exponent) {
    return lk_exp2(exponent * lk_log2(base));
}

LK_INLINE float lk_srgb_decode(float value) {
    return value <= 0.04045f ? value / 12.92f : lk_texture_power((value + 0.055f) / 1.055f, 2.4f);
}

LK_INLINE float lk_srgb_encode(float value) {
    return value <= 0.04045f / 12.92f ? value * 12.92f
                                      : 1.055f * lk_texture_power(value, 1.0f / 2.4f) - 0.055f;
}

LK_INLINE float lk_curved(float value, lk_curves curves, int channel) {
    return curves.hdr >> channel & 1    ? lk_hdr_decode(value)
           : curves.srgb >> channel & 1 ? lk_srgb_decode(value)
                                        : value;
}

/* The slope of lk_curved at `value`, where it gave `curved`. */
LK_INLINE float lk_curve_slope(float value, float curved, lk_curves curves, int channel) {
    if (curves.hdr >> channel & 1) {
        return 0.69314718f * (fabsf(curved) + LK_HDR_KNEE);
    }
    if (curves.srgb >> channel & 1) {
        return value <= 0.04045f ? 1.0f / 12.92f : 2.4f * curved / (value + 0.055f);
    }
    return 1.0f;
}

/* What a value counts as in an error. */
LK_INLINE float lk_measured(float value, lk_curves curves, int channel) {
    const float limited = lk_limit_to_half(value);
    return curves.hdr >> channel & 1 ? limited / (1.0f + fabsf(limited)) : value;
}

/* The error before the clamp, so that an output stuck outside the range is still pulled back. */
LK_INLINE float lk_training_error(float output, lk_channel_range range, float source) {
    const float error = output * range.scale + range.bias - source;
    const float least = source <= range.low ? 0.0f : -INFINITY;
    const float most = source >= range.high ? 0.0f : INFINITY;
    return lk_clamp(error, least, most);
}

/* What takes the place of the training error in the mask's gradient. Texels of 0 and 1 are pushed
   past those values, for the clamp to restore. Their neighbours resist by their clamped error. */
LK_INLINE float lk_mask_pull(float output, lk_channel_range range, float source, lk_loss loss) {
    const float value = output * range.scale + range.bias;
    const float above_zero = lk_larger(value + loss.mask_margin, 0.0f);
    const float below_one = lk_larger(1.0f + loss.mask_margin - value, 0.0f);
    return source <= 0.0f   ? loss.mask_weight * above_zero
           : source >= 1.0f ? -loss.mask_weight * below_one
                            : lk_clamp(value, 0.0f, 1.0f) - source;
}

/* Training sums latent gradients in fixed point, where the order of additions does not matter.
   A latent receives at most 512 terms, so limiting each to 2^21 rules out overflow. */
LK_INLINE int32_t lk_fixed_gradient(float gradient) {
    return lk_is_finite(gradient) ? lk_round(lk_clamp(gradient * 0x1p14f, -0x1p21f, 0x1p21f)) : 0;
}

/* Two neighbouring fixed-point sums share one 64-bit word, and so one atomic addition. */
LK_INLINE uint64_t lk_join_fixed(int32_t first, int32_t second) {
    return (uint64_t)(int64_t)first + ((uint64_t)(int64_t)second << 32);
}

LK_INLINE int32_t lk_split_fixed(uint64_t both, int which) {
    return (int32_t)(uint32_t)(which ? (both + 0x80000000u) >> 32 : both);
}

/* One update of Adam, with both bias corrections folded into `rate`. No step exceeds `limit`,
   which keeps a run stable when its variance is out of date. */
typedef struct {
    lk_betas betas;
    float rate, limit;
} lk_adam;

/* Keeps the moments of idle entries out of the subnormals, which are slow on CPUs. */
#define LK_MOMENT_FLOOR 1e-20f

LK_INLINE float lk_adam_momentum(lk_adam adam, float momentum, float gradient) {
    return gradient + adam.betas.momentum * (momentum - gradient) + LK_MOMENT_FLOOR;
}

LK_INLINE float lk_adam_variance(lk_adam adam, float variance, float gradient) {
    const float square = gradient * gradient + LK_MOMENT_FLOOR;
    return square + adam.betas.variance * (variance - square);
}

LK_INLINE float lk_adam_step(lk_adam adam, float momentum, float variance) {
    return lk_clamp(adam.rate * momentum / (sqrtf(variance) + 1e-10f), -adam.limit, adam.limit);
}

LK_INLINE float lk_nearest_level(lk_levels levels, float value) {
    return levels.low + (float)lk_level_number(levels, value) * levels.step;
}

typedef struct {
    float value;
    /* Two bfloat16: momentum below, and variance above, which is negative if frozen. */
    uint32_t moments;
} lk_latent;

/* `dither` rounds each at random, so that slow averages do not stall. */
LK_INLINE uint32_t lk_join_moments(float momentum, float variance, uint32_t dither) {
    return (lk_float_bits(momentum) + (dither & 0xffff)) >> 16 |
           ((lk_float_bits(variance) + (dither & 0xffff)) & 0xffff0000u);
}

/* Latents are rounded a few at a time, so that those still free make up for the rest. */
LK_INLINE bool lk_latent_is_frozen(lk_latent latent, lk_latent_course course) {
    return (course.snap > 0.0f) & (latent.moments >> 31);
}

LK_INLINE lk_latent lk_step_latent(lk_latent latent, float gradient, lk_adam adam, lk_levels levels,
                                   lk_latent_course course, uint32_t random) {
    const float momentum = lk_adam_momentum(adam, lk_bits_float(latent.moments << 16), gradient);
    const float variance =
        lk_adam_variance(adam, lk_bits_float(latent.moments & 0x7fff0000u), gradient);
    const float share = lk_clamp(course.pull * levels.inverse_step, 0.0f, 1.0f);
    const float drawn = share * (lk_nearest_level(levels, latent.value) - latent.value);
    const float moved = latent.value + drawn - lk_adam_step(adam, momentum, variance);
    const float limited = lk_clamp(moved, levels.low, levels.high);
    const float level = lk_nearest_level(levels, limited);
    /* Judged before the clamp, or every latent that touched it would freeze at once. */
    const bool snaps = (fabsf(moved - level) < course.snap * levels.step) | (course.snap > 0.5f);
    const bool frozen = lk_latent_is_frozen(latent, course);
    const float value = frozen ? latent.value : snaps ? level : limited;
    const uint32_t moments = lk_join_moments(momentum, variance, random);
    const lk_latent next = {value, moments | (uint32_t)(frozen | snaps) << 31};
    return next;
}

/* From random bits to [-1/2, 1/2). */
LK_INLINE float lk_centred(uint32_t random) {
    return (float)(int32_t)(random >> 16) * 0x1p-16f - 0.5f;
}

/* What the network sees of a latent: noise stands in for the rounding still to come. */
LK_INLINE float lk_noisy_latent(lk_latent latent, lk_levels levels, lk_latent_course course,
                                uint32_t random) {
    const float distance = fabsf(latent.value - lk_nearest_level(levels, latent.value));
    const float width = levels.step + course.settling * (2.0f * distance - levels.step);
    const float noise = lk_latent_is_frozen(latent, course) ? 0.0f : course.noise * width;
    return latent.value + noise * lk_centred(random);
}

LK_INLINE lk_latent lk_first_latent(uint32_t key, int index) {
    const lk_latent latent = {lk_centred(lk_random_bits(~key, (uint32_t)index)) * LK_LATENT_STEP,
                              0};
    return latent;
}

#endif
