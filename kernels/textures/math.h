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

LK_INLINE int lk_latent_code(float value) {
    return lk_round((value + LK_LATENT_LIMIT) * (1.0f / LK_LATENT_STEP));
}

typedef struct {
    int columns, rows, features;
} lk_grid;

LK_INLINE lk_grid lk_grid_of(int width, int height, int cell, int features) {
    const lk_grid grid = {lk_ceil_div(width, cell), lk_ceil_div(height, cell), features};
    return grid;
}

LK_INLINE lk_grid lk_fine_grid(const lk_texture *texture) {
    return lk_grid_of(texture->width, texture->height, LK_FINE_CELL, texture->fine_features);
}

LK_INLINE lk_grid lk_coarse_grid(const lk_texture *texture) {
    return lk_grid_of(texture->width, texture->height, LK_COARSE_CELL, texture->coarse_features);
}

/* Both grids together stay under 2^30 latents at the largest size. */
LK_INLINE int lk_grid_latents(lk_grid grid) {
    return grid.columns * grid.rows * grid.features;
}

/* Index of a node's first latent. One past the last column or row wraps to the first; nodes
   further out serve only texels outside the image, so any node will do for them. */
LK_INLINE int lk_node_index(lk_grid grid, int column, int row) {
    return ((row < grid.rows ? row : 0) * grid.columns + (column < grid.columns ? column : 0)) *
           grid.features;
}

/* Bilinear weight of `corner` at texel (x, y) of a coarse cell. */
LK_INLINE float lk_coarse_tap(int x, int y, int corner) {
    const float right = ((float)x + 0.5f) / LK_COARSE_CELL;
    const float down = ((float)y + 0.5f) / LK_COARSE_CELL;
    return (corner % 2 ? right : 1.0f - right) * (corner / 2 ? down : 1.0f - down);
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

/* The error before the clamp, so that an output stuck outside the range is still pulled back. */
LK_INLINE float lk_training_error(float output, lk_channel_range range, float source) {
    const float error = output * range.scale + range.bias - source;
    const float least = source <= range.low ? 0.0f : -INFINITY;
    const float most = source >= range.high ? 0.0f : INFINITY;
    return lk_clamp(error, least, most);
}

/* Training sums latent gradients in fixed point, where the order of additions does not matter.
   A latent receives at most 128 terms, so limiting each to 2^21 rules out overflow. */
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

typedef struct {
    float value, momentum, variance;
} lk_latent;

LK_INLINE float lk_nearest_level(float value) {
    return lk_latent_value(lk_latent_code(value));
}

/* Latents are rounded a few at a time, so that those still free make up for the rest. Once
   snapping has begun, a latent that sits exactly on a level is frozen. */
LK_INLINE bool lk_latent_is_frozen(float value, float snap) {
    return snap > 0.0f && value == lk_nearest_level(value);
}

LK_INLINE lk_latent lk_step_latent(lk_latent latent, float gradient, lk_adam adam, float snap) {
    lk_latent next;
    next.momentum = lk_adam_momentum(adam, latent.momentum, gradient);
    next.variance = lk_adam_variance(adam, latent.variance, gradient);
    const float moved = lk_clamp(latent.value - lk_adam_step(adam, next.momentum, next.variance),
                                 -LK_LATENT_LIMIT, LK_LATENT_LIMIT);
    const float level = lk_nearest_level(moved);
    const float snapped = fabsf(moved - level) < snap * LK_LATENT_STEP ? level : moved;
    next.value = lk_latent_is_frozen(latent.value, snap) ? latent.value : snapped;
    return next;
}

/* What the network sees of a latent: noise stands in for the rounding still to come. */
LK_INLINE float lk_noisy_latent(float value, float snap, float noise, uint32_t key, int index) {
    const float offset = (lk_random_uniform(key, (uint32_t)index) - 0.5f) * LK_LATENT_STEP;
    return value + (lk_latent_is_frozen(value, snap) ? 0.0f : offset * noise);
}

LK_INLINE lk_latent lk_first_latent(uint32_t key, int index) {
    const lk_latent latent = {(lk_random_uniform(~key, (uint32_t)index) - 0.5f) * LK_LATENT_STEP,
                              0.0f, 0.0f};
    return latent;
}

#endif
