/* The stages that textures.c strings together. Each has a CPU and a GPU implementation. */
#ifndef LK_TEXTURES_STAGES_H
#define LK_TEXTURES_STAGES_H

#include "core/dispatch.h"
#include "core/items.h"
#include "textures/math.h"

/* A *partial* is one worker's share of a batch's gradient: the parameter vector, then each level's
   squared error and count of texels. They are added in a fixed order, so runs repeat exactly. */
enum {
    LK_ERRORS_AT = LK_PARAMETERS,
    LK_PARTIAL_FLOATS = LK_PARAMETERS + 32,
    LK_MAX_PARTIALS = 192, /* from one stage */
    /* The weights and level 0's taps: with the biases, all that the tiled kernels touch. */
    LK_TILED_PARAMETERS = LK_TAPS_AT + LK_CELL_TEXELS * LK_TAP_ROW,
};

typedef struct {
    float *data; /* [2 * LK_MAX_PARTIALS, LK_PARTIAL_FLOATS] */
    int count;
    int tiled; /* the first so many hold only level 0's error and LK_TILED_PARAMETERS */
} lk_partials;

/* Returns the first of them. */
LK_INLINE float *lk_append_partials(lk_partials *partials, int count) {
    partials->count += count;
    return partials->data + (partials->count - count) * LK_PARTIAL_FLOATS;
}

/* The partials that hold entry `at`, which is no bias. */
LK_INLINE lk_partials lk_partials_with(lk_partials all, int at) {
    const bool everywhere =
        at < LK_TILED_PARAMETERS || (at >= LK_ERRORS_AT && at < LK_ERRORS_AT + 2);
    const int skipped = everywhere ? 0 : all.tiled;
    const lk_partials some = {all.data + skipped * LK_PARTIAL_FLOATS, all.count - skipped, 0};
    return some;
}

/* Rows of LK_WIDTH parameters that have a gradient. */
LK_INLINE int lk_live_rows(lk_partials partials) {
    return partials.count > partials.tiled ? LK_BIASES_AT / LK_WIDTH
                                           : LK_TILED_PARAMETERS / LK_WIDTH;
}

/* The tiles or blocks (first + i * stride) mod total, for i < count, numbered row by row. */
typedef struct {
    int first, stride, count, total;
} lk_batch;

LK_INLINE int lk_batch_tile(lk_batch batch, int index) {
    return (int)((batch.first + (int64_t)index * batch.stride) % batch.total);
}

/* Forward and backward passes over a batch of 8x8 tiles of level 0, whose cell is 4, for float32
   latents and weights. */
typedef struct {
    lk_texture texture;
    lk_batch batch;
    /* With gains, `image` is the source and latent gradients are added in fixed point. Without,
       it is the gradient at the output and they are added as float32. */
    lk_loss loss;
    lk_image image;
    void *latent_gradient;
    lk_partials *partials; /* on the host; the stage appends its own */
} lk_gradient_args;

/* Texels that are decoded one by one: samples or, with no `uv`, those of a region row by row. */
typedef struct {
    lk_texture texture;
    lk_samples samples;
    lk_region region; /* with samples, one row of them */
    lk_curves curves;
    lk_image out;
} lk_gather_args;

/* Forward and backward passes over texels one by one. With `samples.uv` the fields are those of
   lk_texture_backward_args. Without, it trains on a batch of 4x4 blocks, numbered through the
   levels, and the fields are those of lk_texture_train_args. */
typedef struct {
    lk_texture texture;
    lk_loss loss;
    lk_image image;
    void *latent_gradient;
    lk_partials *partials;

    lk_samples samples;
    lk_curves curves;
    float *place_gradient;

    lk_batch batch;
    int first_level;
    const void *mips;
    float level_weights[LK_MAX_LEVELS];
} lk_scatter_args;

typedef struct {
    lk_items items;
    lk_texture_prepare_args job;
} lk_prepare_args;

typedef struct {
    lk_partials partials;
    float *sum; /* [LK_PARAMETERS], added to */
} lk_sum_partials_args;

/* Adam for each row of 64 parameters. A neuron's row, with its bias, is first rotated into its
   layer's basis; a basis whose row i is zero freezes input i. A row whose gradient is not finite
   stays as it is. */
typedef struct {
    lk_partials partials;
    float *parameters, *momentum, *variance;
    const float *basis;
    float *gradient; /* [LK_PARAMETERS]: receives the sum of the partials */
    lk_training_totals *totals;
    int step;
    lk_adam neuron_adam, tap_adam;
    /* Each level's offsets move at this share of the taps' rate. */
    float offset_paces[LK_MAX_LEVELS - 1];
    float shrink; /* of weights, not of biases or taps */
} lk_step_network_args;

LK_INLINE lk_adam lk_row_adam(const lk_step_network_args *args, int row) {
    lk_adam adam = row < LK_NEURONS ? args->neuron_adam : args->tap_adam;
    const int mip = row - LK_OFFSETS_AT / LK_WIDTH;
    const float pace = mip < 0 ? 1.0f : args->offset_paces[mip];
    adam.rate *= pace;
    adam.limit *= pace;
    return adam;
}

/* Where entry i of a row lies in the parameter vector; entry LK_WIDTH is a neuron's bias. */
LK_INLINE int lk_row_entry(int row, int i) {
    return i < LK_WIDTH ? row * LK_WIDTH + i : LK_BIASES_AT + row;
}

LK_INLINE void lk_add_to_totals(lk_training_totals *totals, int level, float squared_error,
                                float texels) {
    if (lk_is_finite(squared_error)) {
        totals->errors[level][0] += squared_error;
        totals->errors[level][1] += texels;
    }
}

typedef struct {
    float *value;
    uint32_t *moments;  /* as in lk_latent */
    float *noisy;       /* what the next epoch reads */
    uint64_t *gradient; /* of each pair, in fixed point */
} lk_latent_state;

/* For a run of latents of one width: spends and clears the gradient, or with `start` draws their
   first values. */
typedef struct {
    lk_latent_state latents;
    int first, count; /* both even */
    bool start;
    lk_adam adam;
    lk_levels levels;
    lk_latent_course course;
    uint32_t key;
} lk_step_latents_args;

/* One run of codes of one width. */
typedef struct {
    int count, bits, bytes;
    const float *values; /* [count] */
    uint8_t *codes;      /* [bytes] */
} lk_pack_latents_args;

LK_INLINE uint8_t lk_packed_byte(const lk_pack_latents_args *args, int byte) {
    const int bits = args->bits, first = byte * (bits == LK_NARROW_BITS ? 4 : 2);
    const lk_levels levels = lk_levels_of(bits);
    int codes = 0;
    for (int i = 0; i * bits < 8 && first + i < args->count; i++) {
        codes |= lk_level_number(levels, args->values[first + i]) << i * bits;
    }
    return (uint8_t)codes;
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

/* One channel's term in the error of a decoded region. */
LK_INLINE float lk_squared_error(const lk_texture_decode_args *args, int x, int y, int channel) {
    const bool hidden = args->mask_channel >= 0 && channel != args->mask_channel &&
                        lk_image_read(&args->source, x, y, args->mask_channel) == 0.0f;
    const float error =
        lk_measured(lk_image_read(&args->out, x, y, channel), args->curves, channel) -
        lk_measured(lk_image_read(&args->source, x, y, channel), args->curves, channel);
    return hidden || !(args->valid_channels >> channel & 1) ? 0.0f : error * error;
}

LK_DECLARE_KERNEL(lk_decode, lk_texture_decode_args); /* all of level 0, with a cell of 4 */
LK_DECLARE_KERNEL(lk_gather, lk_gather_args);
LK_DECLARE_KERNEL(lk_measure, lk_texture_decode_args); /* after lk_gather */
LK_DECLARE_KERNEL(lk_scatter, lk_scatter_args);
LK_DECLARE_KERNEL(lk_prepare, lk_prepare_args);
LK_DECLARE_KERNEL(lk_statistics, lk_texture_statistics_args);
LK_DECLARE_KERNEL(lk_gradient, lk_gradient_args);
LK_DECLARE_KERNEL(lk_sum_partials, lk_sum_partials_args);
LK_DECLARE_KERNEL(lk_step_network, lk_step_network_args);
LK_DECLARE_KERNEL(lk_step_latents, lk_step_latents_args);
LK_DECLARE_KERNEL(lk_pack_latents, lk_pack_latents_args);

#endif
