/* The public functions, as sequences of stages on either device. */
#include "textures/textures.h"

#include "core/arena.h"
#include "textures/stages.h"

static int tile_count(int width, int height) {
    return lk_ceil_div(width, LK_COARSE_CELL) * lk_ceil_div(height, LK_COARSE_CELL);
}

static float *take_partials(lk_arena *arena) {
    return lk_arena_take(arena, sizeof(float) * LK_MAX_PARTIALS * LK_PARTIAL_FLOATS);
}

lk_status lk_texture_decode(const lk_texture_decode_args *args, lk_target target) {
    if (args->source.data) {
        LK_TRY(lk_zero(args->mse, sizeof(double) * args->texture.channels, target));
    }
    return LK_RUN(lk_decode, args, target);
}

lk_status lk_texture_statistics(const lk_texture_statistics_args *args, lk_target target) {
    return LK_RUN(lk_statistics, args, target);
}

size_t lk_texture_backward_workspace(void) {
    lk_arena arena = {0};
    take_partials(&arena);
    return lk_arena_size(&arena);
}

lk_status lk_texture_backward(const lk_texture_backward_args *args, lk_target target) {
    const lk_texture *texture = &args->texture;
    const size_t fine = lk_grid_latents(lk_fine_grid(texture));
    const size_t coarse = lk_grid_latents(lk_coarse_grid(texture));
    LK_TRY(lk_zero(args->fine_gradient, sizeof(float) * fine, target));
    LK_TRY(lk_zero(args->coarse_gradient, sizeof(float) * coarse, target));
    LK_TRY(lk_zero(args->parameter_gradient, sizeof(float) * LK_PARAMETERS, target));

    lk_arena arena = {.base = args->workspace};
    float *partials = take_partials(&arena);
    lk_sum_partials_args sum = {.partials = partials, .sum = args->parameter_gradient};
    lk_gradient_args gradient = {.texture = *texture,
                                 .image = args->output_gradient,
                                 .mask_channel = -1,
                                 .fine_gradient = args->fine_gradient,
                                 .coarse_gradient = args->coarse_gradient,
                                 .partials = partials,
                                 .partial_count = &sum.partial_count};
    const int tiles = tile_count(texture->width, texture->height);
    for (int first = 0; first < tiles; first += LK_MAX_STEP_TILES) {
        gradient.batch = (lk_batch){first, 1, lk_min(LK_MAX_STEP_TILES, tiles - first), tiles};
        LK_TRY(LK_RUN(lk_gradient, &gradient, target));
        LK_TRY(LK_RUN(lk_sum_partials, &sum, target));
    }
    return LK_OK;
}

typedef struct {
    int fine_count; /* where the coarse grid starts among the latents */
    lk_latent_state latents;
    float *partials;
} training_buffers;

static training_buffers carve_training(const lk_texture_train_args *args, lk_arena *arena) {
    const int fine =
        lk_grid_latents(lk_grid_of(args->width, args->height, LK_FINE_CELL, args->fine_features));
    const int coarse = lk_grid_latents(
        lk_grid_of(args->width, args->height, LK_COARSE_CELL, args->coarse_features));
    const size_t bytes = sizeof(float) * (fine + coarse);
    training_buffers buffers = {.fine_count = fine, .latents.count = fine + coarse};
    buffers.latents.value = lk_arena_take(arena, bytes);
    buffers.latents.momentum = lk_arena_take(arena, bytes);
    buffers.latents.variance = lk_arena_take(arena, bytes);
    buffers.latents.noisy = lk_arena_take(arena, bytes);
    buffers.latents.gradient = lk_arena_take(arena, bytes);
    buffers.partials = take_partials(arena);
    return buffers;
}

size_t lk_texture_train_workspace(const lk_texture_train_args *args) {
    lk_arena arena = {0};
    carve_training(args, &arena);
    return lk_arena_size(&arena);
}

static int common_divisor(int a, int b) {
    while (b != 0) {
        const int rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

/* An epoch walks the tiles from a random start with a stride near the golden section of their
   number, so each of its batches is spread evenly over the image. */
static lk_batch draw_batch(const lk_texture_train_args *args, int step) {
    const int tiles = tile_count(args->width, args->height);
    const int64_t part = step % args->steps_per_epoch;
    const uint32_t key = lk_random_key(~args->seed, (uint32_t)(step / args->steps_per_epoch));
    lk_batch epoch = {.first = (int)(lk_random_bits(key, 0) % (uint32_t)tiles), .total = tiles};
    epoch.stride = 1 + (int)((float)tiles * (0.61f + 0.015f * lk_random_uniform(key, 1)));
    while (common_divisor(epoch.stride, tiles) != 1) {
        epoch.stride++;
    }
    const int begin = (int)(part * tiles / args->steps_per_epoch);
    const int end = (int)((part + 1) * tiles / args->steps_per_epoch);
    return (lk_batch){lk_batch_tile(epoch, begin), epoch.stride % tiles, end - begin, tiles};
}

/* `update` counts from 1. */
static lk_adam adam_at(lk_betas betas, float rate, int update) {
    const double correction =
        sqrt(1.0 - pow(betas.variance, update)) / (1.0 - pow(betas.momentum, update));
    return (lk_adam){betas, (float)(rate * correction), rate};
}

static lk_status train_network(const lk_texture_train_args *args, const training_buffers *buffers,
                               int step, lk_target target) {
    const lk_schedule_entry entry = args->schedule[step - args->first_step];
    lk_step_network_args update = {
        .partials = buffers->partials,
        .parameters = args->parameters,
        .momentum = args->moments,
        .variance = args->moments + LK_PARAMETERS,
        .basis = args->basis,
        .gradient = args->history + (size_t)(step % LK_GRADIENT_HISTORY) * LK_PARAMETERS,
        .totals = args->totals,
        .step = step,
        .neuron_adam = adam_at(args->network_betas, entry.network_rate, step + 1),
        .tap_adam = adam_at(args->network_betas, entry.tap_rate, step + 1),
        .shrink = entry.shrink,
    };
    const lk_gradient_args gradient = {
        .texture = {.width = args->width,
                    .height = args->height,
                    .channels = args->channels,
                    .fine_features = args->fine_features,
                    .coarse_features = args->coarse_features,
                    .fine = buffers->latents.noisy,
                    .coarse = buffers->latents.noisy + buffers->fine_count,
                    .taps = args->parameters + LK_TAPS_AT,
                    .weight_dtype = LK_FLOAT32,
                    .weights = args->parameters,
                    .biases = args->parameters + LK_BIASES_AT,
                    .ranges = args->ranges},
        .batch = draw_batch(args, step),
        .gains = args->gains,
        .image = args->source,
        .mask_channel = args->mask_channel,
        .fine_gradient = buffers->latents.gradient,
        .coarse_gradient = buffers->latents.gradient + buffers->fine_count / 2,
        .partials = buffers->partials,
        .partial_count = &update.partial_count,
    };
    LK_TRY(LK_RUN(lk_gradient, &gradient, target));
    return LK_RUN(lk_step_network, &update, target);
}

/* Prepares the latents for epoch number `epoch`. */
static lk_status train_latents(const lk_texture_train_args *args, const training_buffers *buffers,
                               int epoch, lk_schedule_entry entry, lk_target target) {
    const lk_step_latents_args update = {
        .latents = buffers->latents,
        .start = epoch == 0,
        .adam = adam_at(args->latent_betas, entry.latent_rate, lk_max(epoch, 1)),
        .snap = entry.snap,
        .noise = entry.noise,
        .key = lk_random_key(args->seed, (uint32_t)epoch),
    };
    return LK_RUN(lk_step_latents, &update, target);
}

lk_status lk_texture_train(const lk_texture_train_args *args, lk_target target) {
    lk_arena arena = {.base = args->workspace};
    const training_buffers buffers = carve_training(args, &arena);

    for (int i = 0; i < args->steps; i++) {
        const int step = args->first_step + i;
        if (step == 0) {
            LK_TRY(train_latents(args, &buffers, 0, args->schedule[i], target));
        }
        LK_TRY(train_network(args, &buffers, step, target));
        if ((step + 1) % args->steps_per_epoch == 0) {
            const int epoch = (step + 1) / args->steps_per_epoch;
            LK_TRY(train_latents(args, &buffers, epoch, args->schedule[i], target));
        }
    }

    const lk_latent_state *latents = &buffers.latents;
    const lk_pack_latents_args fine = {buffers.fine_count / 2, latents->value, args->fine_codes};
    const lk_pack_latents_args coarse = {(latents->count - buffers.fine_count) / 2,
                                         latents->value + buffers.fine_count, args->coarse_codes};
    LK_TRY(LK_RUN(lk_pack_latents, &fine, target));
    return LK_RUN(lk_pack_latents, &coarse, target);
}
