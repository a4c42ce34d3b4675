/* The forward pass on the CPU, one 8x8 tile at a time. Activations are [texel][feature], so every
   inner loop runs along features. A tile's working set stays in the L2 cache. */
#ifndef LK_TEXTURES_NETWORK_CPU_H
#define LK_TEXTURES_NETWORK_CPU_H

#include "core/simd.h"
#include "textures/stages.h"

enum {
    TILE = LK_COARSE_CELL,
    TILE_TEXELS = TILE * TILE,
    TILE_NODES = 3, /* fine nodes along a tile's side */
    OUTPUTS = LK_TEXTURE_CHANNELS,
    TILE_VALUES = TILE_TEXELS * OUTPUTS,
    ACTIVATIONS = TILE_TEXELS * LK_WIDTH,
};

/* A texture's parameters in float32. Weights are [input][neuron]. */
typedef struct {
    LK_ALIGNED float hidden[2][LK_WIDTH * LK_WIDTH];
    float output[LK_WIDTH * OUTPUTS];
    float biases[LK_NEURONS];
    float taps[LK_CELL_TEXELS][LK_CORNERS][LK_FINE_INPUTS]; /* for the tiled kernels */
    float scale[OUTPUTS], bias[OUTPUTS], low[OUTPUTS], high[OUTPUTS];
    float coarse_taps[TILE_TEXELS][LK_CORNERS];
} network;

/* The nodes around a tile, with features repeated to one per input; also their gradients. */
typedef struct {
    LK_ALIGNED float fine[TILE_NODES * TILE_NODES][LK_FINE_INPUTS];
    float coarse[LK_CORNERS][LK_COARSE_INPUTS];
} tile_nodes;

LK_INLINE void prepare_network(network *net, const lk_texture *texture, lk_dtype dtype) {
    for (int row = 0; row < LK_NEURONS; row++) {
        const float scale = texture->weight_scales ? texture->weight_scales[row] : 1.0f;
        const bool hidden = row < LK_OUTPUT_ROW;
        float *column = hidden ? &net->hidden[row / LK_WIDTH][row % LK_WIDTH]
                               : &net->output[row - LK_OUTPUT_ROW];
        const int neurons = hidden ? LK_WIDTH : OUTPUTS;
        for (int i = 0; i < LK_WIDTH; i++) {
            column[i * neurons] = scale * lk_stored_weight(texture->weights, texture->weight_dtype,
                                                           row * LK_WIDTH + i);
        }
    }
    memcpy(net->biases, texture->biases, sizeof net->biases);
    memcpy(net->taps, texture->taps,
           lk_min(texture->chain.tap_rows, LK_CELL_TEXELS) * sizeof *net->taps);
    for (int c = 0; c < OUTPUTS; c++) {
        const lk_channel_range range = lk_range_of(texture, c, dtype);
        net->scale[c] = range.scale;
        net->bias[c] = range.bias;
        net->low[c] = range.low;
        net->high[c] = range.high;
    }
    for (int texel = 0; texel < TILE_TEXELS; texel++) {
        for (int corner = 0; corner < LK_CORNERS; corner++) {
            net->coarse_taps[texel][corner] = lk_coarse_tap(texel % TILE, texel / TILE, corner);
        }
    }
}

LK_INLINE lk_channel_range channel_range(const network *net, int c) {
    return (lk_channel_range){net->scale[c], net->bias[c], net->low[c], net->high[c]};
}

LK_INLINE int fine_node_index(const lk_texture *texture, int tile_x, int tile_y, int node) {
    return lk_node_index(texture->chain.mips[0].grids[0], 2 * tile_x + node % TILE_NODES,
                         2 * tile_y + node / TILE_NODES);
}

LK_INLINE int coarse_node_index(const lk_texture *texture, int tile_x, int tile_y, int corner) {
    return lk_node_index(texture->chain.mips[0].grids[1], tile_x + corner % 2, tile_y + corner / 2);
}

/* Which of a tile's fine nodes is `corner` of the cell that holds `texel`. */
LK_INLINE int fine_node_of(int texel, int corner) {
    return (texel / TILE / LK_FINE_CELL + corner / 2) * TILE_NODES + texel % TILE / LK_FINE_CELL +
           corner % 2;
}

LK_INLINE int cell_position_of(int texel) {
    return texel / TILE % LK_FINE_CELL * LK_FINE_CELL + texel % LK_FINE_CELL;
}

LK_INLINE void load_node(float *node, int inputs, const lk_texture *texture, lk_grid grid,
                         int index) {
    const int features = grid.features;
    if (texture->packed) {
        for (int f = 0; f < features; f += 2) {
            const int pair =
                (int)lk_code_pair(texture->latents, lk_pair_nibble(grid, index + f), grid.bits);
            node[f] = lk_latent_value(pair & 15);
            node[f + 1] = lk_latent_value(pair >> 4);
        }
    } else {
        memcpy(node, (const float *)texture->latents + index, sizeof(float) * features);
    }
    for (int i = features; i < inputs; i++) {
        // NOLINTNEXTLINE(clang-analyzer-core.uninitialized.Assign): there are at least 2 features
        node[i] = node[i - features];
    }
}

LK_INLINE void load_nodes(tile_nodes *nodes, const lk_texture *texture, int tile_x, int tile_y) {
    for (int node = 0; node < TILE_NODES * TILE_NODES; node++) {
        load_node(nodes->fine[node], LK_FINE_INPUTS, texture, texture->chain.mips[0].grids[0],
                  fine_node_index(texture, tile_x, tile_y, node));
    }
    for (int corner = 0; corner < LK_CORNERS; corner++) {
        load_node(nodes->coarse[corner], LK_COARSE_INPUTS, texture, texture->chain.mips[0].grids[1],
                  coarse_node_index(texture, tile_x, tile_y, corner));
    }
}

LK_INLINE void interpolate(float *restrict inputs, const network *net, const tile_nodes *nodes) {
    for (int texel = 0; texel < TILE_TEXELS; texel++) {
        lk_vector sums[LK_WIDTH / LK_LANES] = {0};
#pragma GCC unroll 4
        for (int corner = 0; corner < LK_CORNERS; corner++) {
            const lk_vector *taps = (const lk_vector *)net->taps[cell_position_of(texel)][corner];
            const lk_vector *fine = (const lk_vector *)nodes->fine[fine_node_of(texel, corner)];
            const lk_vector *coarse = (const lk_vector *)nodes->coarse[corner];
            for (int v = 0; v < LK_FINE_INPUTS / LK_LANES; v++) {
                sums[v] += taps[v] * fine[v];
            }
            for (int v = 0; v < LK_COARSE_INPUTS / LK_LANES; v++) {
                sums[LK_FINE_INPUTS / LK_LANES + v] += net->coarse_taps[texel][corner] * coarse[v];
            }
        }
        memcpy(&inputs[texel * LK_WIDTH], sums, sizeof sums);
    }
}

LK_INLINE void apply_layer(float *out, int neurons, const float *inputs, const float *weights,
                           const float *biases) {
    lk_multiply((lk_product){.rows = TILE_TEXELS,
                             .columns = neurons,
                             .depth = LK_WIDTH,
                             .a = inputs,
                             .a_row = LK_WIDTH,
                             .a_column = 1,
                             .b = weights,
                             .start = biases,
                             .out = out});
}

/* Inlined into a large caller, GCC leaves this loop scalar, which doubles a texel's time. */
static __attribute__((noinline, unused)) void activate(float *out, const float *raw) {
    for (int i = 0; i < ACTIVATIONS; i++) {
        out[i] = lk_hard_gelu(raw[i]);
    }
}

/* Leaves hidden layer `layer` in `out`, and its values before the activation in `raw`, which may
   be the same buffer. */
LK_INLINE void hidden_layer(float *out, float *raw, const float *inputs, const network *net,
                            int layer) {
    apply_layer(raw, LK_WIDTH, inputs, net->hidden[layer], &net->biases[layer * LK_WIDTH]);
    activate(out, raw);
}

LK_INLINE void output_layer(float *out, const float *inputs, const network *net) {
    apply_layer(out, OUTPUTS, inputs, net->output, &net->biases[LK_OUTPUT_ROW]);
}

/* From the inputs in `even` to the outputs in `odd`. */
LK_INLINE void run_network(float *even, float *odd, const network *net) {
    hidden_layer(odd, odd, even, net, 0);
    hidden_layer(even, even, odd, net, 1);
    output_layer(odd, even, net);
}

/* The part of a tile that lies inside the image. */
typedef struct {
    int x, y, width, height;
} tile_area;

LK_INLINE tile_area area_of(const lk_mip *mip, int tile_x, int tile_y) {
    return (tile_area){TILE * tile_x, TILE * tile_y, lk_min(TILE, mip->width - TILE * tile_x),
                       lk_min(TILE, mip->height - TILE * tile_y)};
}

LK_INLINE void read_tile_as(lk_dtype dtype, float *restrict values, float *restrict counted,
                            lk_image image, tile_area area, int channels, int mask_channel) {
    uint32_t samples[TILE_VALUES] = {0};
    for (int y = 0; y < area.height; y++) {
        for (int x = 0; x < area.width; x++) {
            for (int c = 0; c < channels; c++) {
                const int64_t offset = lk_image_offset(&image, area.x + x, area.y + y, c);
                samples[(y * TILE + x) * OUTPUTS + c] = lk_load_sample(image.data, dtype, offset);
            }
        }
    }
    for (int i = 0; i < TILE_VALUES; i++) {
        values[i] = lk_sample_to_float(dtype, samples[i]);
    }
    for (int y = 0; y < area.height; y++) {
        for (int x = 0; x < area.width; x++) {
            const int at = (y * TILE + x) * OUTPUTS;
            const int limit = mask_channel < 0 || values[at + mask_channel] != 0.0f ? channels : 0;
#pragma GCC unroll 1
            for (int c = 0; c < OUTPUTS; c++) {
                counted[at + c] = c < limit || c == mask_channel ? 1.0f : 0.0f;
            }
        }
    }
}

/* Reads a tile as [texel][OUTPUTS]. `counted` is 1 where a value takes part in an error, and 0
   outside the image, past the last channel and under the mask. */
LK_INLINE void read_tile(float *values, float *counted, const lk_image *image, tile_area area,
                         int channels, int mask_channel) {
    memset(counted, 0, sizeof(float) * TILE_VALUES);
    if (image->dtype == LK_UINT8) {
        read_tile_as(LK_UINT8, values, counted, *image, area, channels, mask_channel);
    } else if (image->dtype == LK_UINT16) {
        read_tile_as(LK_UINT16, values, counted, *image, area, channels, mask_channel);
    } else if (image->dtype == LK_FLOAT16) {
        read_tile_as(LK_FLOAT16, values, counted, *image, area, channels, mask_channel);
    } else {
        read_tile_as(LK_FLOAT32, values, counted, *image, area, channels, mask_channel);
    }
}

#endif
