/* Forward and backward passes on the CPU. A task owns a run of the batch's tiles and one partial.
   The split does not depend on the number of threads, so neither does the result of training. */
#include <stdatomic.h>

#include "core/pool.h"
#include "textures/network_cpu.h"

enum { TILES_PER_TASK = 8, MAX_TASKS = 64 };

typedef struct {
    const lk_gradient_args *args;
    const network *net;
    int tasks;
} differentiation;

/* Turns the network's outputs into the gradient of the training loss. */
static void loss_gradient(float *restrict outputs, float *restrict partial,
                          const differentiation *job, tile_area area) {
    const lk_gradient_args *args = job->args;
    LK_ALIGNED float source[TILE_VALUES], counted[TILE_VALUES];
    LK_ALIGNED float gains[OUTPUTS] = {0}, sums[OUTPUTS] = {0};
    memcpy(gains, args->gains, sizeof(float) * args->texture.channels);
    read_tile(source, counted, &args->image, area, args->texture.channels, args->mask_channel);
    for (int at = 0; at < TILE_VALUES; at += OUTPUTS) {
#pragma GCC unroll 1
        for (int c = 0; c < OUTPUTS; c++) {
            const float error =
                counted[at + c] *
                lk_training_error(outputs[at + c], channel_range(job->net, c), source[at + c]);
            sums[c] += error * error;
            outputs[at + c] = error * gains[c];
        }
    }
    for (int c = 0; c < OUTPUTS; c++) {
        partial[LK_ERROR_AT] += gains[c] != 0.0f ? sums[c] : 0.0f;
    }
    partial[LK_TEXELS_AT] += (float)(area.width * area.height);
}

/* Adds a layer's weight and bias gradients to `partial`, and passes the gradient to its inputs. */
LK_INLINE void backward_layer(float *input_gradient, float *restrict partial, const float *gradient,
                              const float *inputs, const float *weights, int first_row,
                              int neurons) {
    float *weight_gradient = &partial[first_row * LK_WIDTH];
    lk_multiply((lk_product){.rows = neurons,
                             .columns = LK_WIDTH,
                             .depth = TILE_TEXELS,
                             .a = gradient,
                             .a_row = 1,
                             .a_column = neurons,
                             .b = inputs,
                             .start = weight_gradient,
                             .start_stride = LK_WIDTH,
                             .out = weight_gradient});
    for (int n = 0; n < neurons; n += LK_LANES) {
        lk_vector sum = {0};
        for (int texel = 0; texel < TILE_TEXELS; texel++) {
            sum += *(const lk_vector *)&gradient[texel * neurons + n];
        }
        *(lk_vector *)&partial[LK_BIASES_AT + first_row + n] += sum;
    }
    lk_multiply((lk_product){.rows = TILE_TEXELS,
                             .columns = LK_WIDTH,
                             .depth = neurons,
                             .a = gradient,
                             .a_row = neurons,
                             .a_column = 1,
                             .b = &weights[first_row * LK_WIDTH],
                             .out = input_gradient});
}

static void backward_activation(float *restrict gradient, const float *restrict raw) {
    for (int i = 0; i < ACTIVATIONS; i++) {
        gradient[i] *= lk_hard_gelu_slope(raw[i]);
    }
}

static void backward_interpolation(tile_nodes *node_gradient, float *partial, const float *gradient,
                                   const network *net, const tile_nodes *nodes) {
    memset(node_gradient, 0, sizeof *node_gradient);
    for (int texel = 0; texel < TILE_TEXELS; texel++) {
        const lk_vector *fine = (const lk_vector *)&gradient[texel * LK_WIDTH];
        const lk_vector *coarse = fine + LK_FINE_INPUTS / LK_LANES;
        const int position = cell_position_of(texel);
#pragma GCC unroll 4
        for (int corner = 0; corner < LK_CORNERS; corner++) {
            const int node = fine_node_of(texel, corner);
            float *taps = &partial[LK_TAPS_AT + (position * LK_CORNERS + corner) * LK_FINE_INPUTS];
            for (int v = 0; v < LK_FINE_INPUTS / LK_LANES; v++) {
                ((lk_vector *)taps)[v] += fine[v] * ((const lk_vector *)nodes->fine[node])[v];
                ((lk_vector *)node_gradient->fine[node])[v] +=
                    fine[v] * ((const lk_vector *)net->taps[position][corner])[v];
            }
            for (int v = 0; v < LK_COARSE_INPUTS / LK_LANES; v++) {
                ((lk_vector *)node_gradient->coarse[corner])[v] +=
                    coarse[v] * net->coarse_taps[texel][corner];
            }
        }
    }
}

static void add_float(_Atomic float *sum, float term) {
    float seen = atomic_load_explicit(sum, memory_order_relaxed);
    while (!atomic_compare_exchange_weak(sum, &seen, seen + term)) {
    }
}

/* Neighbouring tiles share nodes, so these additions are atomic. */
static void add_node(void *grid, bool fixed, int index, float *node, int inputs, int features) {
    for (int i = inputs - 1; i >= features; i--) {
        node[i - features] += node[i];
    }
    for (int f = 0; fixed && f < features; f += 2) {
        atomic_fetch_add_explicit(
            (_Atomic uint64_t *)grid + (index + f) / 2,
            lk_join_fixed(lk_fixed_gradient(node[f]), lk_fixed_gradient(node[f + 1])),
            memory_order_relaxed);
    }
    for (int f = 0; !fixed && f < features; f++) {
        add_float((_Atomic float *)grid + index + f, node[f]);
    }
}

static void add_nodes(const lk_gradient_args *args, tile_nodes *gradient, int tile_x, int tile_y) {
    const lk_texture *texture = &args->texture;
    const bool fixed = args->gains != NULL;
    for (int node = 0; node < TILE_NODES * TILE_NODES; node++) {
        add_node(args->fine_gradient, fixed, fine_node_index(texture, tile_x, tile_y, node),
                 gradient->fine[node], LK_FINE_INPUTS, texture->fine_features);
    }
    for (int corner = 0; corner < LK_CORNERS; corner++) {
        add_node(args->coarse_gradient, fixed, coarse_node_index(texture, tile_x, tile_y, corner),
                 gradient->coarse[corner], LK_COARSE_INPUTS, texture->coarse_features);
    }
}

static void differentiate_tile(float *partial, const differentiation *job, int tile_x, int tile_y) {
    const lk_gradient_args *args = job->args;
    const tile_area area = area_of(&args->texture, tile_x, tile_y);
    const float *weights = args->texture.weights;
    tile_nodes nodes, node_gradient;
    LK_ALIGNED float inputs[LK_LAYERS][ACTIVATIONS], raw[2][ACTIVATIONS], outputs[TILE_VALUES];

    load_nodes(&nodes, &args->texture, tile_x, tile_y);
    interpolate(inputs[0], job->net, &nodes);
    for (int layer = 0; layer < 2; layer++) {
        hidden_layer(inputs[layer + 1], raw[layer], inputs[layer], job->net, layer);
    }
    if (args->gains) {
        output_layer(outputs, inputs[2], job->net);
        loss_gradient(outputs, partial, job, area);
    } else {
        float counted[TILE_VALUES];
        read_tile(outputs, counted, &args->image, area, args->texture.channels, -1);
    }

    /* Each layer's inputs give way to their gradient. */
    backward_layer(inputs[2], partial, outputs, inputs[2], weights, LK_OUTPUT_ROW, OUTPUTS);
    for (int layer = 1; layer >= 0; layer--) {
        backward_activation(inputs[layer + 1], raw[layer]);
        backward_layer(inputs[layer], partial, inputs[layer + 1], inputs[layer], weights,
                       layer * LK_WIDTH, LK_WIDTH);
    }
    backward_interpolation(&node_gradient, partial, inputs[0], job->net, &nodes);
    add_nodes(args, &node_gradient, tile_x, tile_y);
}

static void differentiate_tiles(const void *context, int task) {
    const differentiation *job = context;
    const lk_batch batch = job->args->batch;
    const int columns = lk_ceil_div(job->args->texture.width, TILE);
    float *partial = &job->args->partials[task * LK_PARTIAL_FLOATS];
    memset(partial, 0, sizeof(float) * LK_PARTIAL_FLOATS);
    for (int i = batch.count * task / job->tasks; i < batch.count * (task + 1) / job->tasks; i++) {
        const int tile = lk_batch_tile(batch, i);
        differentiate_tile(partial, job, tile % columns, tile / columns);
    }
}

lk_status LK_CPU_BUILD(lk_gradient)(const lk_gradient_args *args, lk_target target) {
    (void)target;
    network net;
    prepare_network(&net, &args->texture, LK_FLOAT32);
    const int tasks = lk_min(lk_ceil_div(args->batch.count, TILES_PER_TASK), MAX_TASKS);
    lk_parallel_for(tasks, differentiate_tiles, &(differentiation){args, &net, tasks});
    *args->partial_count = tasks;
    return LK_OK;
}
