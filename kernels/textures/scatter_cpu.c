/* Forward and backward passes on the CPU, over texels that lie anywhere. A task owns a run of tiles
   and one partial. A tile is 64 samples, or four training blocks. */
#include "core/pool.h"
#include "textures/backward_cpu.h"
#include "textures/gather_cpu.h"

enum { TILE_BLOCKS = TILE_TEXELS / LK_BLOCK_TEXELS, BLOCK_VALUES = LK_BLOCK_TEXELS * OUTPUTS };

typedef struct {
    const lk_scatter_args *args;
    const network *net;
    int tiles, tasks;
    float *partials;
} differentiation;

static void add_corners(const lk_scatter_args *args, corner_nodes *gradient,
                        const texel_reads *reads, int coarse) {
    const int inputs = coarse ? LK_COARSE_INPUTS : LK_FINE_INPUTS;
    for (int c = 0; c < LK_CORNERS; c++) {
        float *node = &gradient->values[c][coarse * LK_FINE_INPUTS];
        add_node(args->latent_gradient, !args->samples.uv, reads->stencils[coarse].corners[c], node,
                 inputs, args->texture.chain.mips[reads->level].grids[coarse].features);
        memset(node, 0, sizeof(float) * inputs);
    }
}

/* Passes the gradient of a tile's first `rows` inputs to the taps, offsets and latents. */
static void scatter_inputs(const lk_scatter_args *args, float *partial, const float *gradient,
                           const texel_reads *reads, int rows) {
    corner_nodes nodes, sums = {0};
    for (int row = 0; row < rows; row++) {
        const texel_reads *here = &reads[row];
        const lk_vector *slope = (const lk_vector *)&gradient[row * LK_WIDTH];
        load_corners(&nodes, &args->texture, here, row > 0 ? here - 1 : NULL);
#pragma GCC unroll 4
        for (int c = 0; c < LK_CORNERS; c++) {
            const int at = here->stencils[0].tap * LK_TAP_ROW + c * LK_FINE_INPUTS;
            lk_vector *sum = (lk_vector *)sums.values[c];
            for (int v = 0; v < FINE_VECTORS; v++) {
                ((lk_vector *)&partial[LK_TAPS_AT + at])[v] +=
                    slope[v] * ((const lk_vector *)nodes.values[c])[v];
                sum[v] += slope[v] * ((const lk_vector *)&args->texture.taps[at])[v];
            }
            for (int v = FINE_VECTORS; v < INPUT_VECTORS; v++) {
                sum[v] += slope[v] * coarse_tap_of(here, c);
            }
        }
        for (int v = 0; here->level > 0 && v < INPUT_VECTORS; v++) {
            ((lk_vector *)&partial[LK_OFFSETS_AT + (here->level - 1) * LK_WIDTH])[v] += slope[v];
        }
        for (int coarse = 0; coarse < 2; coarse++) {
            if (row + 1 == rows || !share_cell(here, here + 1, coarse)) {
                add_corners(args, &sums, here, coarse);
            }
        }
    }
}

static void forward(activations *tile, const differentiation *job, const texel_reads *reads) {
    gather_inputs(tile->inputs[0], &job->args->texture, reads);
    forward_layers(tile, job->net);
    output_layer(tile->outputs, tile->inputs[2], job->net);
}

static void backward(activations *tile, const differentiation *job, float *partial,
                     const texel_reads *reads, int rows) {
    memset(&tile->outputs[rows * OUTPUTS], 0, sizeof(float) * (TILE_TEXELS - rows) * OUTPUTS);
    backward_layers(tile, partial, job->args->texture.weights);
    scatter_inputs(job->args, partial, tile->inputs[0], reads, rows);
}

/* Turns the outputs of a block, in Z order, into the gradient of the loss. */
static void block_loss(float *outputs, float *partial, const differentiation *job, lk_texel block) {
    const lk_scatter_args *args = job->args;
    const lk_mip *mip = &args->texture.chain.mips[block.level];
    const lk_image image = lk_level_source(args, block.level);
    const int channels = args->texture.channels, hiding = hiding_channel(args->loss);
    LK_ALIGNED float source[BLOCK_VALUES] = {0}, counted[BLOCK_VALUES] = {0};
    float *errors = &partial[LK_ERRORS_AT + 2 * block.level];
    for (int turn = 0; turn < LK_BLOCK_TEXELS; turn++) {
        const lk_texel texel = lk_block_texel(block, lk_z_order(turn));
        if (texel.x < mip->width && texel.y < mip->height) {
            const bool shown =
                hiding < 0 || lk_image_read(&image, texel.x, texel.y, hiding) != 0.0f;
            for (int c = 0; c < channels; c++) {
                source[turn * OUTPUTS + c] = lk_image_read(&image, texel.x, texel.y, c);
                counted[turn * OUTPUTS + c] = shown || c == hiding ? 1.0f : 0.0f;
            }
            errors[1] += 1.0f;
        }
    }
    errors[0] += loss_gradient(outputs, source, counted, LK_BLOCK_TEXELS, job->net, channels,
                               args->loss, args->level_weights[block.level]);
}

static void train_tile(float *partial, const differentiation *job, int first) {
    const lk_scatter_args *args = job->args;
    const int count = lk_min(TILE_BLOCKS, args->batch.count - first);
    lk_texel blocks[TILE_BLOCKS];
    texel_reads reads[TILE_TEXELS];
    for (int b = 0; b < TILE_BLOCKS; b++) {
        blocks[b] = lk_block_of(args, first + b);
        for (int turn = 0; turn < LK_BLOCK_TEXELS; turn++) {
            reads[b * LK_BLOCK_TEXELS + turn] =
                reads_of(&args->texture, lk_block_texel(blocks[b], lk_z_order(turn)));
        }
    }
    activations tile;
    forward(&tile, job, reads);
    for (int b = 0; b < count; b++) {
        block_loss(&tile.outputs[b * BLOCK_VALUES], partial, job, blocks[b]);
    }
    backward(&tile, job, partial, reads, count * LK_BLOCK_TEXELS);
}

/* Turns one term's outputs into their gradient, and adds to that of its sample's place. */
static void term_gradient(float *outputs, const differentiation *job, const lk_term *term,
                          int64_t index) {
    const lk_scatter_args *args = job->args;
    const int channels = args->texture.channels;
    const float *gradient = (const float *)args->image.data + index * channels;
    float to_weight = 0.0f;
    for (int c = 0; c < channels; c++) {
        const float value = lk_channel_value(outputs[c], channel_range(job->net, c));
        const float curved = lk_curved(value, args->curves, c);
        to_weight += gradient[c] * curved;
        outputs[c] = gradient[c] * args->loss.gains[c] * term->weight *
                     lk_curve_slope(value, curved, args->curves, c);
    }
    memset(&outputs[channels], 0, sizeof(float) * (OUTPUTS - channels));
    for (int i = 0; i < 3; i++) {
        args->place_gradient[3 * index + i] += to_weight * term->slopes[i];
    }
}

static void differentiate_samples(float *partial, const differentiation *job, int first) {
    const lk_scatter_args *args = job->args;
    const int count = lk_min(TILE_TEXELS, args->samples.count - first);
    lk_term terms[TILE_TEXELS];
    texel_reads reads[TILE_TEXELS];
    activations tile;
    memset(&args->place_gradient[3 * (int64_t)first], 0, sizeof(float) * 3 * count);
    for (int number = 0; number < lk_term_count(args->samples.filter, args->texture.chain.levels);
         number++) {
        find_terms(terms, reads, &args->texture, &args->samples, first, number);
        forward(&tile, job, reads);
        for (int row = 0; row < count; row++) {
            term_gradient(&tile.outputs[row * OUTPUTS], job, &terms[row], first + row);
        }
        backward(&tile, job, partial, reads, count);
    }
}

static void differentiate_tiles(const void *context, int task) {
    const differentiation *job = context;
    float *partial = &job->partials[task * LK_PARTIAL_FLOATS];
    memset(partial, 0, sizeof(float) * LK_PARTIAL_FLOATS);
    const int end = (int)((int64_t)job->tiles * (task + 1) / job->tasks);
    for (int tile = (int)((int64_t)job->tiles * task / job->tasks); tile < end; tile++) {
        if (job->args->samples.uv) {
            differentiate_samples(partial, job, tile * TILE_TEXELS);
        } else {
            train_tile(partial, job, tile * TILE_BLOCKS);
        }
    }
}

lk_status LK_CPU_BUILD(lk_scatter)(const lk_scatter_args *args, lk_target target) {
    (void)target;
    network net;
    prepare_network(&net, &args->texture, LK_FLOAT32);
    const int tiles = args->samples.uv ? lk_ceil_div(args->samples.count, TILE_TEXELS)
                                       : lk_ceil_div(args->batch.count, TILE_BLOCKS);
    const int tasks = tasks_for(tiles);
    const differentiation job = {args, &net, tiles, tasks,
                                 lk_append_partials(args->partials, tasks)};
    lk_parallel_for(tasks, differentiate_tiles, &job);
    return LK_OK;
}
