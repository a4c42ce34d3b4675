/* The stages that textures.c strings together. Each has a CPU and a GPU implementation. */
#ifndef LK_TEXTURES_STAGES_H
#define LK_TEXTURES_STAGES_H

#include "core/dispatch.h"
#include "textures/math.h"

/* A *partial* is one worker's share of a batch's gradient: the parameter vector, then its squared
   error and its count of texels. They are added in a fixed order, so runs repeat exactly. */
enum {
    LK_ERROR_AT = LK_PARAMETERS,
    LK_TEXELS_AT,
    LK_PARTIAL_FLOATS = LK_PARAMETERS + 16,
    LK_MAX_PARTIALS = 192,
};

/* The 8x8 tiles (first + i * stride) mod total, for i < count, numbered row by row. */
typedef struct {
    int first, stride, count, total;
} lk_batch;

LK_INLINE int lk_batch_tile(lk_batch batch, int index) {
    return (int)((batch.first + (int64_t)index * batch.stride) % batch.total);
}

/* Forward and backward passes over a batch, for float32 latents and weights. */
typedef struct {
    lk_texture texture;
    lk_batch batch;
    /* With gains, `image` is the source and latent gradients are added in fixed point. Without,
       it is the gradient at the output and they are added as float32. */
    const float *gains;
    lk_image image;
    int mask_channel;
    void *fine_gradient, *coarse_gradient;
    float *partials;    /* [LK_MAX_PARTIALS, LK_PARTIAL_FLOATS] */
    int *partial_count; /* on the host: receives how many were written */
} lk_gradient_args;

typedef struct {
    const float *partials;
    int partial_count;
    float *sum; /* [LK_PARAMETERS], added to */
} lk_sum_partials_args;

/* Adam for each row of 64 parameters. A neuron's row, with its bias, is first rotated into its
   layer's basis; a basis whose row i is zero freezes input i. A row whose gradient is not finite
   stays as it is. */
typedef struct {
    const float *partials;
    int partial_count;
    float *parameters, *momentum, *variance;
    const float *basis;
    float *gradient; /* [LK_PARAMETERS]: receives the sum of the partials */
    lk_training_totals *totals;
    int step;
    lk_adam neuron_adam, tap_adam;
    float shrink; /* of weights, not of biases or taps */
} lk_step_network_args;

enum { LK_PARAMETER_ROWS = LK_BIASES_AT / LK_WIDTH };

/* Where entry i of a row lies in the parameter vector; entry LK_WIDTH is a neuron's bias. */
LK_INLINE int lk_row_entry(int row, int i) {
    return i < LK_WIDTH ? row * LK_WIDTH + i : LK_BIASES_AT + row;
}

LK_INLINE void lk_add_to_totals(lk_training_totals *totals, float squared_error, float texels) {
    if (lk_is_finite(squared_error)) {
        totals->squared_error += squared_error;
        totals->texels += texels;
    }
}

/* Both grids as one vector, the fine one first. */
typedef struct {
    int count;
    float *value, *momentum, *variance;
    float *noisy;       /* what the next epoch reads */
    uint64_t *gradient; /* [count / 2], in fixed point */
} lk_latent_state;

/* Spends and clears the gradient, or with `start` draws the first latents. */
typedef struct {
    lk_latent_state latents;
    bool start;
    lk_adam adam;
    float snap, noise;
    uint32_t key;
} lk_step_latents_args;

typedef struct {
    int bytes;
    const float *values; /* [2 * bytes] */
    uint8_t *codes;
} lk_pack_latents_args;

LK_INLINE uint8_t lk_pack_pair(const float *pair) {
    return (uint8_t)(lk_latent_code(pair[0]) | lk_latent_code(pair[1]) << 4);
}

LK_INLINE lk_channel_summary lk_empty_summary(void) {
    const lk_channel_summary summary = {INFINITY, -INFINITY, 0.0, 0.0};
    return summary;
}

LK_INLINE lk_channel_summary lk_merge_summaries(lk_channel_summary a, lk_channel_summary b) {
    const lk_channel_summary both = {b.low < a.low ? b.low : a.low,
                                     b.high > a.high ? b.high : a.high, a.sum + b.sum,
                                     a.sum_of_squares + b.sum_of_squares};
    return both;
}

LK_INLINE lk_channel_summary lk_summary_with(lk_channel_summary summary, double value) {
    const lk_channel_summary single = {value, value, value, value * value};
    return lk_merge_summaries(summary, single);
}

LK_DECLARE_KERNEL(lk_decode, lk_texture_decode_args);
LK_DECLARE_KERNEL(lk_statistics, lk_texture_statistics_args);
LK_DECLARE_KERNEL(lk_gradient, lk_gradient_args);
LK_DECLARE_KERNEL(lk_sum_partials, lk_sum_partials_args);
LK_DECLARE_KERNEL(lk_step_network, lk_step_network_args);
LK_DECLARE_KERNEL(lk_step_latents, lk_step_latents_args);
LK_DECLARE_KERNEL(lk_pack_latents, lk_pack_latents_args);

#endif
