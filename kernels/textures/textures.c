/* The public functions, as sequences of stages on either device. */
#include "textures/textures.h"

#include "core/arena.h"
#include "textures/texels.h"

enum { STEADY_BLOCKS = 16 }; /* of a level in each step, from which its offsets move freely */

static float *take_partials(lk_arena *arena) {
    return lk_arena_take(arena, sizeof(float) * 2 * LK_MAX_PARTIALS * LK_PARTIAL_FLOATS);
}

lk_status lk_texture_decode(const lk_texture_decode_args *args, lk_target target) {
    if (args->source.data) {
        LK_TRY(lk_zero(args->mse, sizeof(double) * args->texture.channels, target));
    }
    const lk_chain *chain = &args->texture.chain;
    const lk_region region = args->region;
    if (lk_chain_is_tiled(chain) && region.level == 0 && region.width == chain->mips[0].width &&
        region.height == chain->mips[0].height && !(args->curves.hdr | args->curves.srgb)) {
        return LK_RUN(lk_decode, args, target);
    }
    const lk_gather_args gather = {.texture = args->texture,
                                   .samples.count = region.width * region.height,
                                   .region = region,
                                   .curves = args->curves,
                                   .out = args->out};
    LK_TRY(LK_RUN(lk_gather, &gather, target));
    return args->source.data ? LK_RUN(lk_measure, args, target) : LK_OK;
}

lk_status lk_texture_sample(const lk_texture_sample_args *args, lk_target target) {
    const lk_gather_args gather = {.texture = args->texture,
                                   .samples = args->samples,
                                   .region = {.width = args->samples.count, .height = 1},
                                   .curves = args->curves,
                                   .out = args->out};
    return args->samples.count > 0 ? LK_RUN(lk_gather, &gather, target) : LK_OK;
}

lk_status lk_texture_statistics(const lk_texture_statistics_args *args, lk_target target) {
    return LK_RUN(lk_statistics, args, target);
}

lk_status lk_texture_prepare(const lk_texture_prepare_args *args, lk_target target) {
    const int texels =
        lk_max(args->width >> args->halve, 1) * lk_max(args->height >> args->halve, 1);
    const lk_prepare_args prepare = {.items.count = texels, .job = *args};
    return LK_RUN(lk_prepare, &prepare, target);
}

size_t lk_texture_backward_workspace(void) {
    lk_arena arena = {0};
    take_partials(&arena);
    return lk_arena_size(&arena);
}

static lk_status backward_tiles(const lk_texture_backward_args *args, lk_sum_partials_args *sum,
                                lk_target target) {
    lk_gradient_args gradient = {.texture = args->texture,
                                 .image = args->output_gradient,
                                 .latent_gradient = args->latent_gradient,
                                 .partials = &sum->partials};
    const int tiles = lk_chain_tiles(&args->texture.chain);
    for (int first = 0; first < tiles; first += LK_MAX_STEP_TILES) {
        gradient.batch = (lk_batch){first, 1, lk_min(LK_MAX_STEP_TILES, tiles - first), tiles};
        sum->partials.count = 0;
        LK_TRY(LK_RUN(lk_gradient, &gradient, target));
        LK_TRY(LK_RUN(lk_sum_partials, sum, target));
    }
    return LK_OK;
}

lk_status lk_texture_backward(const lk_texture_backward_args *args, lk_target target) {
    LK_TRY(lk_zero(args->latent_gradient, sizeof(float) * args->texture.chain.latents, target));
    LK_TRY(lk_zero(args->parameter_gradient, sizeof(float) * LK_PARAMETERS, target));
    lk_arena arena = {.base = args->workspace};
    lk_sum_partials_args sum = {.partials.data = take_partials(&arena),
                                .sum = args->parameter_gradient};
    if (!args->gains) {
        return backward_tiles(args, &sum, target);
    }
    if (args->samples.count == 0) {
        return LK_OK;
    }
    const lk_scatter_args scatter = {.texture = args->texture,
                                     .loss.gains = args->gains,
                                     .image = args->output_gradient,
                                     .latent_gradient = args->latent_gradient,
                                     .partials = &sum.partials,
                                     .samples = args->samples,
                                     .curves = args->curves,
                                     .place_gradient = args->place_gradient};
    LK_TRY(LK_RUN(lk_scatter, &scatter, target));
    return LK_RUN(lk_sum_partials, &sum, target);
}

typedef struct {
    lk_latent_state latents;
    float *partials;
} training_buffers;

static training_buffers carve_training(const lk_chain *chain, lk_arena *arena) {
    const size_t bytes = sizeof(float) * chain->latents;
    training_buffers buffers = {0};
    buffers.latents.value = lk_arena_take(arena, bytes);
    buffers.latents.moments = lk_arena_take(arena, bytes);
    buffers.latents.noisy = lk_arena_take(arena, bytes);
    buffers.latents.gradient = lk_arena_take(arena, bytes);
    buffers.partials = take_partials(arena);
    return buffers;
}

size_t lk_texture_train_workspace(const lk_chain *chain) {
    lk_arena arena = {0};
    carve_training(chain, &arena);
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
static lk_batch draw_batch(const lk_texture_train_args *args, int step, int tiles) {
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

static lk_status differentiate(const lk_texture_train_args *args, const training_buffers *buffers,
                               int step, lk_partials *partials, lk_target target) {
    lk_scatter_args scatter = {
        .texture = {.channels = args->channels,
                    .latents = buffers->latents.noisy,
                    .taps = args->parameters + LK_TAPS_AT,
                    .offsets = args->parameters + LK_OFFSETS_AT,
                    .weight_dtype = LK_FLOAT32,
                    .weights = args->parameters,
                    .biases = args->parameters + LK_BIASES_AT,
                    .ranges = args->ranges,
                    .chain = args->chain},
        .loss = args->loss,
        .image = args->source,
        .latent_gradient = buffers->latents.gradient,
        .partials = partials,
        .first_level = lk_chain_is_tiled(&args->chain),
        .mips = args->mips,
        .level_weights = {1.0f},
    };
    scatter.loss.mask_weight = args->schedule[step - args->first_step].mask_weight;
    memcpy(&scatter.level_weights[1], args->mip_weights, sizeof args->mip_weights);
    if (lk_chain_is_tiled(&args->chain)) {
        const lk_gradient_args gradient = {.texture = scatter.texture,
                                           .batch =
                                               draw_batch(args, step, lk_chain_tiles(&args->chain)),
                                           .loss = scatter.loss,
                                           .image = args->source,
                                           .latent_gradient = scatter.latent_gradient,
                                           .partials = partials};
        LK_TRY(LK_RUN(lk_gradient, &gradient, target));
    }
    int blocks = 0;
    for (int level = scatter.first_level; level < args->chain.levels; level++) {
        blocks += lk_block_count(&args->chain.mips[level]);
    }
    if (blocks > 0) {
        scatter.batch = draw_batch(args, step, blocks);
    }
    return scatter.batch.count > 0 ? LK_RUN(lk_scatter, &scatter, target) : LK_OK;
}

static lk_status train_network(const lk_texture_train_args *args, const training_buffers *buffers,
                               int step, lk_target target) {
    const lk_schedule_entry entry = args->schedule[step - args->first_step];
    lk_step_network_args update = {
        .partials.data = buffers->partials,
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
    /* At the full rate, offsets that few texels speak for wander off where no latent can follow. */
    for (int level = 1; level < args->chain.levels; level++) {
        const float blocks_a_step =
            (float)lk_block_count(&args->chain.mips[level]) / (float)args->steps_per_epoch;
        update.offset_paces[level - 1] = lk_clamp(blocks_a_step / STEADY_BLOCKS, 0.0f, 1.0f);
    }
    LK_TRY(differentiate(args, buffers, step, &update.partials, target));
    return LK_RUN(lk_step_network, &update, target);
}

/* The narrow latents, or all the others. */
typedef struct {
    int first, count, bits;
} latent_run;

static latent_run run_of(const lk_chain *chain, bool narrow) {
    return narrow ? (latent_run){0, chain->narrow, LK_NARROW_BITS}
                  : (latent_run){chain->narrow, chain->latents - chain->narrow, LK_CODE_BITS};
}

/* Prepares the latents for epoch number `epoch`. */
static lk_status train_latents(const lk_texture_train_args *args, const training_buffers *buffers,
                               int epoch, lk_schedule_entry entry, lk_target target) {
    for (int narrow = 0; narrow <= (args->chain.narrow > 0); narrow++) {
        const latent_run run = run_of(&args->chain, narrow);
        const lk_latent_course course = narrow ? entry.narrow : entry.wide;
        const lk_step_latents_args update = {
            .latents = buffers->latents,
            .first = run.first,
            .count = run.count,
            .start = epoch == 0,
            .adam = adam_at(course.betas, course.rate, lk_max(epoch, 1)),
            .levels = lk_levels_of(run.bits),
            .course = course,
            .key = lk_random_key(args->seed, (uint32_t)epoch),
        };
        LK_TRY(LK_RUN(lk_step_latents, &update, target));
    }
    return LK_OK;
}

static lk_status pack_latents(const lk_texture_train_args *args, const training_buffers *buffers,
                              lk_target target) {
    for (int narrow = 0; narrow <= (args->chain.narrow > 0); narrow++) {
        const latent_run run = run_of(&args->chain, narrow);
        const int bytes = (int)(((int64_t)run.count * run.bits + 7) / 8);
        const lk_pack_latents_args pack = {.count = run.count,
                                           .bits = run.bits,
                                           .bytes = bytes,
                                           .values = buffers->latents.value + run.first,
                                           .codes = args->codes +
                                                    (narrow ? 0 : args->chain.code_bytes - bytes)};
        LK_TRY(LK_RUN(lk_pack_latents, &pack, target));
    }
    return LK_OK;
}

lk_status lk_texture_train(const lk_texture_train_args *args, lk_target target) {
    lk_arena arena = {.base = args->workspace};
    const training_buffers buffers = carve_training(&args->chain, &arena);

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
    return pack_latents(args, &buffers, target);
}
