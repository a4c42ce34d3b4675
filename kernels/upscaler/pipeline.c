/* Lays out the upscaler's workspace, and runs a frame's stages. */
#include "upscaler/pipeline.h"

#include "core/arena.h"

/* A U shape. `level` halves the grid of tokens so many times, and `image` names an earlier block.
   A sum's coarser image is always the result of the block before. */
static const struct {
    lk_block_source source;
    int inputs, outputs, level, image;
} blocks[LK_BLOCKS] = {
    {LK_FROM_TOKENS, LK_TOKEN_CHANNELS, 32, 0, 0},
    {LK_FROM_FINER, 32, 64, 1, 0},
    {LK_FROM_FINER, 64, 64, 2, 1},
    {LK_FROM_SAME, 64, 64, 2, 2},
    {LK_FROM_SUM, 64, 32, 1, 1},
    {LK_FROM_SUM, 32, LK_TOKEN_POSITIONS * (LK_GUIDES + LK_STATES), 0, 0},
};

static int block_size(int block) {
    return lk_layer_size(9 * blocks[block].inputs, LK_WIDE) + lk_layer_size(LK_WIDE, LK_WIDE);
}

int lk_upscaler_layers_size(void) {
    int size = lk_layer_size(LK_FILTER_INPUTS, LK_FILTER_FIRST) +
               lk_layer_size(LK_FILTER_FIRST, LK_FILTER_SECOND) +
               lk_layer_size(LK_FILTER_SECOND, LK_FILTER_PADDED);
    for (int block = 0; block < LK_BLOCKS; block++) {
        size += block_size(block);
    }
    return size;
}

static int padded(int side) {
    return lk_ceil_div(side, LK_PADDING) * LK_PADDING;
}

/* The most samples that so many output pixels in a line read, with those beside their own. */
static int samples_under(const lk_upscale_args *args, int outputs, int axis) {
    return (int)((float)(outputs - 1) * args->inverse_scale[axis] + 0.01f) + 4;
}

static void measure(lk_upscale_args *args) {
    for (int i = 0; i < 2; i++) {
        args->padded_size[i] = padded(args->size[i]);
        args->scale[i] = (float)((double)args->output_size[i] / args->size[i]);
        args->inverse_scale[i] = (float)((double)args->size[i] / args->output_size[i]);
        args->tile_size[i] = LK_TILE_SIDE;
    }
    while (samples_under(args, LK_TILE_SIDE, 0) * samples_under(args, args->tile_size[1], 1) >
           LK_TILE_SAMPLES) {
        args->tile_size[1] /= 2;
    }
}

static size_t area(const int *size) {
    return (size_t)size[0] * size[1];
}

static void *take_level(lk_arena *arena, const lk_upscale_args *args, int block) {
    const size_t tokens = area(args->padded_size) / LK_TOKEN_POSITIONS;
    return lk_arena_take(arena, (tokens >> 2 * blocks[block].level) * 2 * blocks[block].outputs);
}

static lk_colors take_colors(lk_arena *arena, size_t count) {
    uint32_t *red_green = lk_arena_take(arena, 4 * count);
    return (lk_colors){red_green, lk_arena_take(arena, 2 * count)};
}

/* Moves `arena` past `other`, which began as its copy. */
static void join(lk_arena *arena, lk_arena other) {
    arena->used = other.used > arena->used ? other.used : arena->used;
}

/* What embed reads, and then in its place what the last block reads. */
static void carve_early(lk_arena *arena, lk_upscale_args *args) {
    lk_upscaler_buffers *to = &args->buffers;
    const size_t pixels = area(args->size);
    lk_arena network = *arena;
    to->exposed = lk_arena_take(arena, 8 * pixels);
    to->depth = lk_arena_take(arena, 4 * pixels);
    to->motion = lk_arena_take(arena, 4 * pixels);
    to->previous_motion = lk_arena_take(arena, 4 * pixels);
    to->levels[0] = take_level(&network, args, 0);
    to->levels[LK_BLOCKS - 2] = take_level(&network, args, LK_BLOCKS - 2);
    join(arena, network);
}

static void carve_late(lk_arena *arena, lk_upscale_args *args, int device) {
    lk_upscaler_buffers *to = &args->buffers;
    const size_t pixels = area(args->size), outputs = area(args->output_size);
    to->warped_weight = lk_arena_take(arena, 2 * outputs);
    if (device == LK_CPU) {
        to->cpu.warped = lk_arena_take(arena, 8 * outputs);
        to->cpu.samples = lk_arena_take(arena, 8 * pixels);
        to->cpu.residuals = lk_arena_take(arena, 8 * pixels);
        return;
    }
    to->gpu.residuals = take_colors(arena, pixels);
    for (int i = 0; i < 2; i++) {
        const int lines = 2 * lk_ceil_div(args->output_size[i], args->tile_size[i]);
        to->gpu.seams[i] = take_colors(arena, (size_t)lines * args->output_size[1 - i]);
    }
}

static void carve(lk_arena *arena, lk_upscale_args *args, int device) {
    lk_upscaler_buffers *to = &args->buffers;
    const size_t pixels = area(args->size), outputs = area(args->output_size);
    to->clock = lk_arena_take(arena, sizeof(lk_clock));
    to->history = lk_arena_take(arena, 8 * outputs);
    to->weight = lk_arena_take(arena, 2 * outputs);
    to->state = lk_arena_take(arena, 8 * pixels);
    to->candidates = lk_arena_take(arena, (device == LK_CPU ? 12 : 4) * pixels);
    to->bands = lk_arena_take(arena, LK_EXPOSURE_BANDS * sizeof(lk_luminance));
    to->auto_exposure = lk_arena_take(arena, sizeof(float));

    lk_arena inner = *arena;
    to->tokens = to->guides =
        lk_arena_take(arena, LK_TOKEN_CHANNELS / LK_TOKEN_POSITIONS * area(args->padded_size));
    for (int block = 1; block < LK_BLOCKS - 2; block++) {
        to->levels[block] = take_level(&inner, args, block);
    }
    join(arena, inner);

    /* Above a ratio of 1.83, the early buffers fit in an output of three channels. */
    lk_arena early = {0};
    carve_early(&early, args);
    if (lk_arena_size(&early) <= 6 * outputs) {
        carve_early(&(lk_arena){.base = (char *)args->output}, args);
        carve_late(arena, args, device);
    } else {
        early = *arena;
        carve_early(&early, args);
        carve_late(arena, args, device);
        join(arena, early);
    }
}

size_t lk_upscaler_workspace_bytes(const int *size, const int *output_size, int device) {
    lk_upscale_args args = {.size = {size[0], size[1]},
                            .output_size = {output_size[0], output_size[1]}};
    lk_arena arena = {0};
    measure(&args);
    carve(&arena, &args, device);
    return lk_arena_size(&arena);
}

static lk_status find_exposure(lk_upscale_args *args, lk_target target) {
    const lk_exposure_args job = {
        .color = args->color,
        .width = args->size[0],
        .height = args->size[1],
        .packed = args->channels == 4 && lk_is_packed(&args->color, LK_FLOAT16, 4),
        .key = 0.18f,
        .bands = args->buffers.bands,
        .exposure = args->buffers.auto_exposure,
    };
    args->scalars.exposure_at = job.exposure;
    return LK_RUN(lk_auto_exposure, &job, target);
}

static lk_image plane(void *data, lk_dtype dtype, int width, int channels) {
    return (lk_image){data, dtype, (int64_t)width * channels, channels, 1};
}

static lk_status embed(const lk_upscale_args *args, lk_target target) {
    const lk_upscaler_buffers *buffers = &args->buffers;
    const lk_clock *clock = buffers->clock;
    const int width = args->size[0];
    lk_embed_args job = {
        .inputs =
            {
                .color = plane(buffers->exposed, LK_FLOAT16, width, 4),
                .depth = plane(buffers->depth, LK_FLOAT32, width, 1),
                .motion = plane(buffers->motion, LK_FLOAT16, width, 2),
                .history = plane(buffers->history, LK_FLOAT16, args->output_size[0], 4),
                .state = plane(buffers->state, LK_FLOAT16, width, 4),
                .previous_motion = plane(buffers->previous_motion, LK_FLOAT16, width, 2),
                .scalars =
                    {
                        .jitter_at = clock->jitter,
                        .previous_jitter_at = clock->previous_jitter,
                        .exposure = 1.0f,
                        .previous_exposure_at = &clock->inverse_ratio,
                        .reset_at = &clock->reset,
                        .reset_bytes = 1,
                        .frame_at = (const uint8_t *)&clock->frame,
                    },
                .change_scale = 4.0f * (float)args->size[1] / 540.0f, /* 4 a render pixel */
                .change_gain = 0.25f,
                .reversed_depth = args->reversed_depth,
                .ldr = args->ldr,
            },
        .noise = args->noise,
        .weights = args->embedding,
        .bias = args->embedding_bias,
        .tokens = buffers->tokens,
        .candidates = (uint16_t *)buffers->candidates,
        .of_frame = true,
    };
    for (int i = 0; i < 2; i++) {
        job.inputs.axes[i] = (lk_frame_axis){.size = args->size[i],
                                             .history_size = args->output_size[i],
                                             .output_size = args->output_size[i],
                                             .motion_scale = args->scale[i]};
    }
    if (args->packed && target.device != LK_CPU) {
        job.inputs.color = args->color;
        job.inputs.depth = args->depth;
        job.inputs.motion = args->motion;
        job.inputs.raw_exposure = &clock->exposure;
    }
    lk_prepare_inputs(&job.inputs);
    return LK_RUN(lk_embed, &job, target);
}

/* Moves `layers` on to the filter's. */
static lk_status run_network(lk_upscale_args *args, lk_target target) {
    const lk_upscaler_buffers *buffers = &args->buffers;
    for (int i = 0; i < LK_BLOCKS; i++) {
        const bool last = i == LK_BLOCKS - 1;
        lk_block_args job = {
            .source = blocks[i].source,
            .inputs = blocks[i].inputs,
            .outputs = blocks[i].outputs,
            .width = args->padded_size[0] / 2 >> blocks[i].level,
            .height = args->padded_size[1] / 2 >> blocks[i].level,
            .image = i == 0 ? buffers->tokens : buffers->levels[blocks[i].image],
            .coarser = i == 0 ? NULL : buffers->levels[i - 1],
            .layers = args->layers,
            .result = last ? buffers->guides : buffers->levels[i],
            .state = last ? buffers->state : NULL,
            .render_width = args->size[0],
            .render_height = args->size[1],
        };
        /* Means wait in the place of a later block's result, which has their shape. */
        if (target.device != LK_CPU && !last && blocks[i + 1].source == LK_FROM_FINER) {
            job.means = buffers->levels[LK_BLOCKS - 2 - i];
        }
        if (target.device != LK_CPU && job.source == LK_FROM_FINER) {
            job.source = LK_FROM_SAME;
            job.image = buffers->levels[LK_BLOCKS - 1 - i];
        }
        LK_TRY(LK_RUN(lk_upscaler_block, &job, target));
        args->layers =
            (const char *)args->layers + block_size(i) * (target.device == LK_CPU ? 4 : 2);
    }
    return LK_OK;
}

lk_status lk_upscale(lk_upscale_args args, void *workspace, lk_target target) {
    measure(&args);
    carve(&(lk_arena){.base = workspace}, &args, target.device);
    args.packed = args.channels == 4 && lk_is_packed(&args.color, LK_FLOAT16, 4) &&
                  lk_is_packed(&args.depth, LK_FLOAT32, 1) &&
                  lk_is_packed(&args.motion, LK_FLOAT16, 2) && args.output_channels == 4 &&
                  lk_is_aligned(args.output, 8);
    if (args.auto_exposure) {
        LK_TRY(find_exposure(&args, target));
    }
    LK_TRY(LK_RUN(lk_upscaler_prepare, &args, target));
    LK_TRY(embed(&args, target));
    LK_TRY(run_network(&args, target));
    LK_TRY(LK_RUN(lk_upscaler_warp, &args, target));
    return LK_RUN(lk_upscaler_blend, &args, target);
}
