/* The upscaler's input stage: a frame and its history become FP8 tokens.
   docs/upscaler-input-stage.md has the model and its symbols. */
#ifndef LK_UPSCALER_H
#define LK_UPSCALER_H

#include "core/image.h"
#include "core/items.h"

enum {
    LK_MAX_RENDER_SIDE = 16384, /* so that the product of two sides fits an int */
    LK_PADDING = 32,            /* the stage covers a multiple of this many pixels each way */
    LK_FEATURES = 20,
    LK_SLOTS = 32, /* of a position, which its features fill in part */
    LK_TOKEN_POSITIONS = 4,
    LK_TOKEN_CHANNELS = 64,
    LK_NOISE_FRAMES = 8,
    LK_NOISE_SIDE = 16,
    LK_EXPOSURE_BANDS = 1024,
};

/* What changes from frame to frame. Each pointer that is set is read in place of its value. */
typedef struct {
    float jitter[2], previous_jitter[2], exposure, previous_exposure;
    int reset, frame;
    const float *jitter_at, *previous_jitter_at, *exposure_at, *previous_exposure_at;
    const uint8_t *reset_at; /* an integer of reset_bytes */
    int reset_bytes;
    const uint8_t *frame_at; /* an integer's low byte */
} lk_frame_scalars;

/* One axis of a frame. */
typedef struct {
    int size, history_size, output_size;
    float motion_scale, motion_offset;

    /* Set by lk_prepare_inputs. */
    int padded_size;
    float inverse_size, scale, inverse_scale; /* 1 / size, s and 1 / s */
    float history_per_pixel, history_per_output_pixel;
    float change_scale; /* with its 540 / H and 1 / s */
} lk_frame_axis;

typedef struct {
    /* float16 or float32. The last three may be absent if `reset` is set, and not by a pointer. */
    lk_image color, depth, motion, history, state, previous_motion;
    lk_frame_axis axes[2];
    lk_frame_scalars scalars;
    float change_scale, change_gain;
    bool reversed_depth, ldr;

    /* For a GPU's packed build: if set, the frame is prepared as it is read, with this exposure. */
    const float *raw_exposure;

    /* Set by lk_prepare_inputs: depth is float32 and the rest float16, in rows of aligned pixels
       that touch, and every offset fits an int. */
    bool packed;
} lk_frame_inputs;

LK_API void lk_prepare_inputs(lk_frame_inputs *inputs);

typedef struct {
    lk_frame_inputs inputs;
    const uint16_t *noise;  /* [8][16][16] */
    const uint8_t *weights; /* e4m3 [128][64] */
    const uint16_t *bias;   /* float16 [64] */
    bool exact, planar;
    bool of_frame;   /* a stage of the upscaler, which on a GPU keeps only the first candidate */
    uint8_t *tokens; /* e4m3 [rows][columns][64], or if planar [2][rows][columns][32] */
    uint16_t *candidates; /* float16 [3][H][W][2] */
    uint8_t *features;    /* e4m3 [padded H][padded W][32], or NULL */
} lk_embed_args;

typedef struct {
    lk_items items; /* the padded positions */
    lk_frame_inputs inputs;
    const float *features;  /* their gradient, [padded H][padded W][32] */
    float *history, *state; /* gradients to add to, [.][.][4] */
} lk_features_backward_args;

typedef struct {
    double sum, count;
} lk_luminance;

typedef struct {
    lk_image color;
    int width, height;
    bool packed; /* as for lk_frame_inputs */
    float key;
    lk_luminance *bands; /* workspace, [LK_EXPOSURE_BANDS] */
    float *exposure;
} lk_exposure_args;

LK_API bool lk_is_packed(const lk_image *image, lk_dtype dtype, int channels);

LK_DECLARE_KERNEL(lk_embed, lk_embed_args);
LK_DECLARE_KERNEL(lk_features_backward, lk_features_backward_args);
LK_DECLARE_KERNEL(lk_auto_exposure, lk_exposure_args);

#endif
