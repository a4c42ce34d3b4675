/* The loss and the network's backward pass on the CPU, for a tile of 64 texels. */
#ifndef LK_TEXTURES_BACKWARD_CPU_H
#define LK_TEXTURES_BACKWARD_CPU_H

#include <stdatomic.h>

#include "textures/network_cpu.h"

/* The split does not depend on the number of threads, so neither does the result of training. */
LK_INLINE int tasks_for(int tiles) {
    return lk_min(lk_ceil_div(tiles, 8), 64);
}

typedef struct {
    LK_ALIGNED float inputs[LK_LAYERS][ACTIVATIONS], raw[2][ACTIVATIONS], outputs[TILE_VALUES];
} activations;

__attribute__((nonnull)) LK_INLINE void forward_layers(activations *tile, const network *net) {
    for (int layer = 0; layer < 2; layer++) {
        hidden_layer(tile->inputs[layer + 1], tile->raw[layer], tile->inputs[layer], net, layer);
    }
}

LK_INLINE int hiding_channel(lk_loss loss) {
    return loss.ignore_masked ? loss.mask_channel : -1;
}

/* Turns the network's outputs into the gradient of the training loss, and returns the squared
   error. `source` and `counted` come from read_tile. */
LK_INLINE float loss_gradient(float *restrict outputs, const float *restrict source,
                              const float *restrict counted, int texels, const network *net,
                              int channels, lk_loss loss, float weight) {
    LK_ALIGNED float gains[OUTPUTS] = {0}, sums[OUTPUTS] = {0};
    for (int c = 0; c < channels; c++) {
        gains[c] = weight * loss.gains[c];
    }
    const int mask = loss.mask_channel;
    for (int at = 0; at < texels * OUTPUTS; at += OUTPUTS) {
        const float mask_output = mask < 0 ? 0.0f : outputs[at + mask];
#pragma GCC unroll 1
        for (int c = 0; c < OUTPUTS; c++) {
            const float error =
                counted[at + c] *
                lk_training_error(outputs[at + c], channel_range(net, c), source[at + c]);
            sums[c] += error * error;
            outputs[at + c] = error * gains[c];
        }
        if (mask >= 0) {
            outputs[at + mask] =
                counted[at + mask] * gains[mask] *
                lk_mask_pull(mask_output, channel_range(net, mask), source[at + mask], loss);
        }
    }
    float squared_error = 0.0f;
    for (int c = 0; c < OUTPUTS; c++) {
        squared_error += gains[c] != 0.0f ? sums[c] : 0.0f;
    }
    return squared_error;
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

LK_INLINE void backward_activation(float *restrict gradient, const float *restrict raw) {
    for (int i = 0; i < ACTIVATIONS; i++) {
        gradient[i] *= lk_hard_gelu_slope(raw[i]);
    }
}

/* From the gradient in `outputs`. Each layer's inputs give way to their gradient. */
__attribute__((nonnull)) LK_INLINE void backward_layers(activations *tile, float *partial,
                                                        const float *weights) {
    backward_layer(tile->inputs[2], partial, tile->outputs, tile->inputs[2], weights, LK_OUTPUT_ROW,
                   OUTPUTS);
    for (int layer = 1; layer >= 0; layer--) {
        backward_activation(tile->inputs[layer + 1], tile->raw[layer]);
        backward_layer(tile->inputs[layer], partial, tile->inputs[layer + 1], tile->inputs[layer],
                       weights, layer * LK_WIDTH, LK_WIDTH);
    }
}

LK_INLINE void add_float(_Atomic float *sum, float term) {
    float seen = atomic_load_explicit(sum, memory_order_relaxed);
    while (!atomic_compare_exchange_weak(sum, &seen, seen + term)) {
    }
}

/* Neighbouring tiles share nodes, so these additions are atomic. */
LK_INLINE void add_node(void *grid, bool fixed, int index, float *node, int inputs, int features) {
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

#endif
