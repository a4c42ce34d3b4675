/* The whole upscaler: its buffers and its stages. docs/upscaler-model.md has the model.

   A frame runs prepare, embed, the network's blocks, warp and blend, in that order. No buffer
   changes roles from one frame to the next, and what the last frame left lies on the device, so one
   captured graph serves every frame. */
#ifndef LK_UPSCALER_PIPELINE_H
#define LK_UPSCALER_PIPELINE_H

#include "upscaler/upscaler.h"

enum {
    LK_BLOCKS = 6,
    LK_WIDE = 64, /* channels between a block's two layers */
    LK_GUIDES = 8,
    LK_STATES = 4,
    LK_FILTER_INPUTS = 48,
    LK_FILTER_FIRST = 64,
    LK_FILTER_SECOND = 32,
    LK_FILTER_OUTPUTS = 24,
    LK_FILTER_PADDED = 32, /* the outputs, as stored */
    LK_TILE_SIDE = 32,     /* a GPU blends tiles so many output pixels wide, and at most as high */
    LK_TILE_SAMPLES = 400, /* the most that one of them may read */
};

/* The layers lie end to end in one array: a block's 3x3 and 1x1 layers, block after block, and then
   the filter's three. Each is its weights [inputs][outputs] and its bias, with a block's outputs
   padded to LK_WIDE. The CPU reads float32. The GPU reads float16, in the order of mma.cuh. */
LK_INLINE LK_CONSTEXPR int lk_layer_size(int inputs, int outputs) {
    return (inputs + 1) * outputs;
}

/* What a block reads: tokens, an image of its own size, the 2x2 means of one twice as large, or an
   image plus one half as large. */
typedef enum { LK_FROM_TOKENS, LK_FROM_SAME, LK_FROM_FINER, LK_FROM_SUM } lk_block_source;

typedef struct {
    lk_block_source source;
    int inputs, outputs; /* channels */
    int width, height;
    const void *image;       /* e4m3 or float16, [.][.][inputs] */
    const uint16_t *coarser; /* for LK_FROM_SUM */
    const void *layers;
    uint16_t *result; /* [height][width][outputs]; of the last block, the guides */
    uint16_t *means; /* if set, of the result's 2x2: a GPU pools here, and takes no LK_FROM_FINER */
    uint64_t *state; /* for the last block alone */
    int render_width, render_height;
} lk_block_args;

/* What the stages know of this frame and the last. All zero, it makes the next frame reset. */
typedef struct {
    float jitter[2], previous_jitter[2];
    float exposure, inverse_ratio; /* the latter is the last frame's exposure over this one's */
    int32_t frame, next_frame;     /* since the last reset: 0, then 1 to 8 over and over */
    uint8_t reset;
} lk_clock;

/* Three float16 values a pixel. */
typedef struct {
    uint32_t *red_green;
    uint16_t *blue;
} lk_colors;

/* Planes of uint64_t hold four float16 a pixel, and those of uint32_t two. Buffers that are not
   needed at the same time share memory. */
typedef struct {
    /* Kept from frame to frame. */
    lk_clock *clock;
    uint64_t *history, *state;
    uint16_t *weight;
    uint32_t *candidates; /* on a GPU, only the nearest surface's */

    /* Up to embed. */
    lk_luminance *bands;
    float *auto_exposure, *depth;
    uint64_t *exposed;
    uint32_t *motion, *previous_motion;

    /* The network's. */
    void *tokens, *levels[LK_BLOCKS - 1], *guides;

    /* From warp to blend, with colours in the history's units. */
    uint16_t *warped_weight;
    struct {
        uint64_t *warped, *samples, *residuals;
    } cpu;
    struct {
        lk_colors residuals, seams[2]; /* see warped.cuh */
    } gpu;
} lk_upscaler_buffers;

typedef struct {
    int size[2], output_size[2];
    bool ldr, reversed_depth, auto_exposure;
    lk_image color, depth, motion; /* float16 or float32 */
    int channels, output_channels; /* 3 or 4 */
    lk_frame_scalars scalars;      /* of which the jitter, the exposure and the reset are read */
    uint16_t *output;              /* holds other things until the last stage */

    const uint16_t *noise, *embedding_bias;
    const uint8_t *embedding;
    const void *layers;

    /* Set by lk_upscale. */
    lk_upscaler_buffers buffers;
    int padded_size[2];
    float scale[2], inverse_scale[2];
    int tile_size[2]; /* powers of two */
    bool packed;      /* as for lk_frame_inputs, and so is the output; both have alpha */
} lk_upscale_args;

LK_API int lk_upscaler_layers_size(void);
LK_API size_t lk_upscaler_workspace_bytes(const int *size, const int *output_size, int device);
LK_API lk_status lk_upscale(lk_upscale_args args, void *workspace, lk_target target);

/* The stages. By the time blend runs, `layers` points at the filter's. */
LK_DECLARE_KERNEL(lk_upscaler_prepare, lk_upscale_args);
LK_DECLARE_KERNEL(lk_upscaler_block, lk_block_args);
LK_DECLARE_KERNEL(lk_upscaler_warp, lk_upscale_args);
LK_DECLARE_KERNEL(lk_upscaler_blend, lk_upscale_args);

#endif
