/* Neural textures: the C interface. docs/texture-model.md states the mathematics.
   Every pointer is to memory on the target's device unless its comment says otherwise. */
#ifndef LK_TEXTURES_H
#define LK_TEXTURES_H

#include "core/image.h"

enum {
    LK_TEXTURE_MAX_SIZE = 16384,
    LK_TEXTURE_CHANNELS = 16, /* outputs of the network */
    LK_FINE_CELL = 4,         /* texels from one node to the next */
    LK_COARSE_CELL = 8,
    LK_CELL_TEXELS = LK_FINE_CELL * LK_FINE_CELL,
    LK_CORNERS = 4,
    LK_FINE_INPUTS = 48,
    LK_COARSE_INPUTS = 16,
    LK_WIDTH = 64, /* inputs of every layer */
    LK_LAYERS = 3,
    LK_OUTPUT_ROW = 2 * LK_WIDTH, /* first row of the last layer in `weights` */
    LK_NEURONS = LK_OUTPUT_ROW + LK_TEXTURE_CHANNELS,

    /* Training keeps weights, taps and biases, and likewise their gradients, in one vector. */
    LK_TAPS_AT = LK_NEURONS * LK_WIDTH,
    LK_BIASES_AT = LK_TAPS_AT + LK_CELL_TEXELS * LK_CORNERS * LK_FINE_INPUTS,
    LK_PARAMETERS = LK_BIASES_AT + LK_NEURONS,

    LK_BASIS = LK_WIDTH + 1, /* a neuron's weights and its bias */
    LK_GRADIENT_HISTORY = 32,
    LK_STATISTICS_BANDS = 256,
};

typedef struct {
    float scale, bias, low, high;
} lk_channel_range;

typedef struct {
    int width, height, channels;
    int fine_features, coarse_features;
    bool packed;                    /* latents are 4-bit codes, not float32 values */
    const void *fine, *coarse;      /* [rows, columns, features] */
    const float *taps;              /* [LK_CELL_TEXELS, LK_CORNERS, LK_FINE_INPUTS] */
    lk_dtype weight_dtype;          /* LK_FLOAT32, LK_FLOAT16, LK_INT8 or LK_E4M3 */
    const void *weights;            /* [LK_NEURONS, LK_WIDTH] */
    const float *weight_scales;     /* [LK_NEURONS], or NULL for ones */
    const float *biases;            /* [LK_NEURONS] */
    const lk_channel_range *ranges; /* [channels], or NULL for the network's own output */
} lk_texture;

typedef struct {
    lk_texture texture;
    lk_image out;            /* the texels of a row are contiguous */
    lk_image source;         /* optional: measure the error against it */
    uint32_t valid_channels; /* a bit for each channel that is measured */
    int mask_channel;        /* where the source is 0 here, the others are not measured; or -1 */
    double *mse;             /* [channels]; needed with a source */
} lk_texture_decode_args;

LK_API lk_status lk_texture_decode(const lk_texture_decode_args *args, lk_target target);

/* Gradients of the network's output, for a texture with float32 latents and weights. */
typedef struct {
    lk_texture texture;
    lk_image output_gradient;               /* the GPU wants its largest entry near 1 */
    float *fine_gradient, *coarse_gradient; /* shaped as the grids */
    float *parameter_gradient;              /* [LK_PARAMETERS] */
    void *workspace;                        /* lk_texture_backward_workspace() bytes */
} lk_texture_backward_args;

LK_API size_t lk_texture_backward_workspace(void);
LK_API lk_status lk_texture_backward(const lk_texture_backward_args *args, lk_target target);

/* Summaries of each channel over LK_STATISTICS_BANDS interleaved sets of rows. */
typedef struct {
    double low, high, sum, sum_of_squares; /* a sum is not finite if any texel is not */
} lk_channel_summary;

typedef struct {
    int width, height, channels;
    lk_image source;
    lk_channel_summary *summaries; /* [LK_STATISTICS_BANDS, channels] */
} lk_texture_statistics_args;

LK_API lk_status lk_texture_statistics(const lk_texture_statistics_args *args, lk_target target);

typedef struct {
    float network_rate, tap_rate, latent_rate;
    float shrink; /* the share of every weight that this step takes away: weight decay */
    float noise;  /* width of the uniform noise on free latents, in quantisation steps */
    float snap;   /* latents this near a level, in steps, move to it and stay */
} lk_schedule_entry;

typedef struct {
    float momentum, variance; /* Adam's beta1 and beta2 */
} lk_betas;

typedef struct {
    double squared_error, texels; /* over all channels, in the batches trained so far */
    double skipped_steps, last_skipped_step;
} lk_training_totals;

/* Runs steps first_step .. first_step + steps - 1; step 0 also draws the first latents.
   An epoch of steps visits every 8x8 tile once. The network moves after each step and the latents
   after each epoch, when their gradient is exact. Results do not depend on thread timing. */
typedef struct {
    int width, height, channels;
    int fine_features, coarse_features;
    lk_image source;
    int mask_channel;               /* as in lk_texture_decode_args */
    const lk_channel_range *ranges; /* [channels] */
    const float *gains;             /* [channels]: gradient at the output per unit of error */

    float *parameters;  /* [LK_PARAMETERS] */
    float *moments;     /* [2, LK_PARAMETERS], zero at step 0 */
    const float *basis; /* [LK_LAYERS, LK_BASIS, LK_BASIS]: Adam runs along its columns */
    float *history;     /* [LK_GRADIENT_HISTORY, LK_PARAMETERS]: step s leaves its gradient in row
                           s % LK_GRADIENT_HISTORY */
    lk_training_totals *totals;
    uint8_t *fine_codes, *coarse_codes; /* the latents after the last step, rounded and packed */
    void *workspace; /* lk_texture_train_workspace() bytes, kept from one call to the next */

    uint64_t seed;
    int first_step, steps, steps_per_epoch;
    const lk_schedule_entry *schedule; /* [steps], on the host */
    lk_betas network_betas, latent_betas;
} lk_texture_train_args;

/* More tiles than this in one step would lose precision in the GPU's float16 sums. */
enum { LK_MAX_STEP_TILES = 4224 };

/* Reads only the size and the feature counts. */
LK_API size_t lk_texture_train_workspace(const lk_texture_train_args *args);
LK_API lk_status lk_texture_train(const lk_texture_train_args *args, lk_target target);

#endif
