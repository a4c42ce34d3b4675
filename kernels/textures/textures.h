/* Neural textures: the C interface. docs/texture-model.md states the mathematics.
   Every pointer is to memory on the target's device unless its comment says otherwise. */
#ifndef LK_TEXTURES_H
#define LK_TEXTURES_H

#include "core/image.h"

enum {
    LK_TEXTURE_MAX_SIZE = 16384,
    LK_MAX_LEVELS = 15,
    LK_MAX_LATENTS = 2000000000, /* their indices are ints */
    LK_CODE_BITS = 4,            /* of a latent */
    LK_NARROW_BITS = 2,          /* of one in a *narrow* grid, which only the first may be */
    LK_TEXTURE_CHANNELS = 16,    /* outputs of the network */
    LK_FINE_CELL = 4,            /* texels from one node to the next, in the tiled kernels */
    LK_COARSE_CELL = 8,
    LK_CELL_TEXELS = LK_FINE_CELL * LK_FINE_CELL,
    LK_CORNERS = 4,
    LK_FINE_INPUTS = 48,
    LK_COARSE_INPUTS = 16,
    LK_WIDTH = 64, /* inputs of every layer */
    LK_LAYERS = 3,
    LK_OUTPUT_ROW = 2 * LK_WIDTH, /* first row of the last layer in `weights` */
    LK_NEURONS = LK_OUTPUT_ROW + LK_TEXTURE_CHANNELS,

    LK_TAP_ROW = LK_CORNERS * LK_FINE_INPUTS,
    LK_LATER_TAP_ROWS = 5, /* what the pairs after the first read */
    LK_MAX_TAP_ROWS = LK_CELL_TEXELS + 2 * LK_LATER_TAP_ROWS,

    /* Training keeps weights, taps, offsets and biases, and likewise their gradients, in one
       vector, with room for the most that any texture has. */
    LK_TAPS_AT = LK_NEURONS * LK_WIDTH,
    LK_OFFSETS_AT = LK_TAPS_AT + LK_MAX_TAP_ROWS * LK_TAP_ROW,
    LK_BIASES_AT = LK_OFFSETS_AT + (LK_MAX_LEVELS - 1) * LK_WIDTH,
    LK_PARAMETERS = LK_BIASES_AT + LK_NEURONS,

    LK_BASIS = LK_WIDTH + 1, /* a neuron's weights and its bias */
    LK_GRADIENT_HISTORY = 32,
    LK_STATISTICS_BANDS = 256,
};

typedef struct {
    float scale, bias, low, high;
} lk_channel_range;

typedef struct {
    int first; /* index of its first latent */
    int columns, rows, features;
    int bits;  /* of each code */
    int saved; /* nibbles, by narrow codes before it */
} lk_grid;

/* One level, and where its parts lie. */
typedef struct {
    int width, height;
    int cell_bits;    /* log2 of the cell */
    int first_tap;    /* a row of the taps */
    int first_texel;  /* among those of levels 1 and on, end to end */
    lk_grid grids[2]; /* fine, coarse */
} lk_mip;

typedef struct {
    int levels, tap_rows, latents;
    int narrow;     /* the first so many latents have LK_NARROW_BITS */
    int code_bytes; /* of all latents, packed */
    int mip_texels; /* of levels 1 and on */
    lk_mip mips[LK_MAX_LEVELS];
} lk_chain;

/* Whether level 0 suits the tiled kernels, which are several times as fast as the others. */
LK_INLINE bool lk_chain_is_tiled(const lk_chain *chain) {
    return 1 << chain->mips[0].cell_bits == LK_FINE_CELL;
}

/* How many 8x8 tiles cover level 0. */
LK_INLINE int lk_chain_tiles(const lk_chain *chain) {
    return lk_ceil_div(chain->mips[0].width, LK_COARSE_CELL) *
           lk_ceil_div(chain->mips[0].height, LK_COARSE_CELL);
}

typedef struct {
    int width, height;
    int cell; /* 2 or 4 */
    int bits; /* of the first grid's codes */
    int levels, tap_rows, pairs;
    const uint8_t *features; /* [pairs, 2], on the host */
} lk_texture_shape;

/* False if no texture has that shape. */
LK_API bool lk_texture_chain(const lk_texture_shape *shape, lk_chain *chain);

enum { LK_CODE_WORD = 8 }; /* bytes */

typedef struct {
    int channels;
    bool packed;                /* latents are codes in whole aligned words, not float32 values */
    const void *latents;        /* [chain.latents] */
    const float *taps;          /* [chain.tap_rows, LK_CORNERS, LK_FINE_INPUTS] */
    const float *offsets;       /* [chain.levels - 1, LK_WIDTH] */
    lk_dtype weight_dtype;      /* LK_FLOAT32, LK_FLOAT16, LK_INT8 or LK_E4M3 */
    const void *weights;        /* [LK_NEURONS, LK_WIDTH] */
    const float *weight_scales; /* [LK_NEURONS], or NULL for ones */
    const float *biases;        /* [LK_NEURONS] */
    const lk_channel_range *ranges; /* [channels], or NULL for the network's own output */
    lk_chain chain;
} lk_texture;

/* A bit for each channel that passes through the curve. */
typedef struct {
    uint32_t hdr, srgb;
} lk_curves;

typedef struct {
    int level, x, y, width, height;
} lk_region;

typedef struct {
    lk_texture texture;
    lk_region region; /* not empty, and inside its level */
    lk_curves curves;
    lk_image out;            /* the texels of a row are contiguous */
    lk_image source;         /* optional, of the region: measure the error against it */
    uint32_t valid_channels; /* a bit for each channel that is measured */
    int mask_channel;        /* where the source is 0 here, the others are not measured; or -1 */
    double *mse;             /* [channels]; needed with a source */
} lk_texture_decode_args;

LK_API lk_status lk_texture_decode(const lk_texture_decode_args *args, lk_target target);

typedef enum { LK_NEAREST, LK_STOCHASTIC, LK_BILINEAR, LK_TRILINEAR, LK_FILTER_COUNT } lk_filter;

enum { LK_MAX_SAMPLES = 2000000000 };

typedef struct {
    int count;
    const float *uv;   /* [count, 2] */
    const float *lods; /* [count], or NULL for `lod` throughout */
    float lod;
    lk_filter filter;
    bool wrap;
    uint32_t key; /* of the stochastic filter's draws */
} lk_samples;

typedef struct {
    lk_texture texture;
    lk_samples samples;
    lk_curves curves;
    lk_image out; /* one contiguous row */
} lk_texture_sample_args;

LK_API lk_status lk_texture_sample(const lk_texture_sample_args *args, lk_target target);

/* Gradients for a texture with float32 latents and weights: of its samples or, with no `gains`, of
   the network's output over level 0, whose cell must then be 4. */
typedef struct {
    lk_texture texture;
    lk_samples samples;
    lk_curves curves;
    lk_image output_gradient; /* float32; for samples, one contiguous row */
    /* The GPU wants the largest gradient at the network's output near 1. Samples take these in
       place of the channels' scales, and the caller undoes their common factor. */
    const float *gains;        /* [channels] */
    float *latent_gradient;    /* [chain.latents] */
    float *parameter_gradient; /* [LK_PARAMETERS] */
    float *place_gradient;     /* [samples.count, 3]: for u, v and the level of detail */
    void *workspace;           /* lk_texture_backward_workspace() bytes */
} lk_texture_backward_args;

LK_API size_t lk_texture_backward_workspace(void);
LK_API lk_status lk_texture_backward(const lk_texture_backward_args *args, lk_target target);

/* Copies `source` to `out`, which is contiguous, has its type and may be itself, with values
   limited to float16's range and then the HDR curve applied. With `halve`, makes the next mip
   instead. */
typedef struct {
    int width, height, channels; /* of the source */
    lk_image source, out;
    lk_curves curves;
    bool halve;
    int64_t *limited; /* optional: counts the values that were NaN or out of range */
} lk_texture_prepare_args;

LK_API lk_status lk_texture_prepare(const lk_texture_prepare_args *args, lk_target target);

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
    float momentum, variance; /* Adam's beta1 and beta2 */
} lk_betas;

/* How latents of one width move. Noise and snap count steps between their levels. */
typedef struct {
    lk_betas betas;
    float rate;
    float noise;    /* width of the uniform noise on free latents */
    float settling; /* the share of that noise which a latent loses as it nears a level */
    float pull;     /* toward the nearest level, for each step of distance from it */
    float snap;     /* latents this near a level move to it and stay */
} lk_latent_course;

typedef struct {
    float network_rate, tap_rate;
    float shrink;      /* the share of every weight that this step takes away: weight decay */
    float mask_weight; /* of the mask's texels of 0 and 1 */
    lk_latent_course wide, narrow;
} lk_schedule_entry;

typedef struct {
    double errors[LK_MAX_LEVELS][2]; /* squared error over all channels, and texels, so far */
    double skipped_steps, last_skipped_step;
} lk_training_totals;

typedef struct {
    const float *gains; /* [channels]: gradient at the output per unit of error */
    int mask_channel;   /* or -1 */
    bool ignore_masked;
    float mask_margin; /* how far past 0 and 1 the mask's texels of those values are pushed */
    float mask_weight; /* the schedule's */
} lk_loss;

/* Runs steps first_step .. first_step + steps - 1; step 0 also draws the first latents.
   An epoch of steps visits every texel once. The network moves after each step and the latents
   after each epoch, when their gradient is exact. Results do not depend on thread timing. */
typedef struct {
    lk_chain chain;
    int channels;
    lk_image source;
    const void *mips;               /* [chain.mip_texels, channels], in the source's type */
    const lk_channel_range *ranges; /* [channels] */
    lk_loss loss;
    float mip_weights[LK_MAX_LEVELS - 1]; /* in the loss, where level 0 has 1 */

    float *parameters;  /* [LK_PARAMETERS] */
    float *moments;     /* [2, LK_PARAMETERS], zero at step 0 */
    const float *basis; /* [LK_LAYERS, LK_BASIS, LK_BASIS]: Adam runs along its columns */
    float *history;     /* [LK_GRADIENT_HISTORY, LK_PARAMETERS]: step s leaves its gradient in row
                           s % LK_GRADIENT_HISTORY */
    lk_training_totals *totals;
    uint8_t *codes;  /* the latents after the last step, rounded and packed */
    void *workspace; /* lk_texture_train_workspace() bytes, kept from one call to the next */

    uint64_t seed;
    int first_step, steps, steps_per_epoch;
    const lk_schedule_entry *schedule; /* [steps], on the host */
    lk_betas network_betas;
} lk_texture_train_args;

/* More tiles than this in one step would lose precision in the GPU's float16 sums. */
enum { LK_MAX_STEP_TILES = 4224 };

LK_API size_t lk_texture_train_workspace(const lk_chain *chain);
LK_API lk_status lk_texture_train(const lk_texture_train_args *args, lk_target target);

#endif
