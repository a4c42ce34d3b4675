/* The network on the GPU: its weights in shared memory, and its layers on fragments.
   A warp's 16 rows are the texels of one fine cell, row by row. */
#ifndef LK_TEXTURES_NETWORK_CUH
#define LK_TEXTURES_NETWORK_CUH

#include "core/tensor_core.cuh"
#include "textures/stages.h"

namespace lk::textures {

constexpr int OUTPUTS = LK_TEXTURE_CHANNELS;
constexpr int FINE_PAIRS = LK_FINE_INPUTS / 2; /* a half2 holds two neighbouring inputs */
constexpr int LANE_CHANNELS = 4;               /* outputs of a texel that one lane holds */

using hidden_fragment = uint32_t[LK_WIDTH / 4];
using output_fragment = float[OUTPUTS / 2];

struct network {
    matrix<LK_WIDTH, LK_WIDTH> hidden[2];
    matrix<OUTPUTS, LK_WIDTH> output;
    uint4 hidden_biases[2][4][2]; /* [layer][t]: the eight pairs of lanes 4g + t */
    float4 output_biases[4];      /* [t] */
    float4 ranges[OUTPUTS];       /* an lk_channel_range each */
};

/* Output column 8j + 2t + e computes channel 4(2j + e) + t. The lanes of a texel then share its
   channels evenly, and a texture with few channels skips whole registers. */
__device__ __forceinline__ int channel_of_column(int column) {
    return column / 8 * 8 + column % 2 * 4 + column % 8 / 2;
}

/* Where an output fragment keeps channel 4 * slot + t of row g + 8 * lower. */
__device__ __forceinline__ constexpr int output_index(int slot, int lower) {
    return slot / 2 * 4 + lower * 2 + slot % 2;
}

__device__ __forceinline__ lk_channel_range range_of(const network &net, int channel) {
    const float4 range = net.ranges[channel];
    return {range.x, range.y, range.z, range.w};
}

template <lk_dtype Stored, int Threads>
__device__ __forceinline__ void load_weights(network &net, const lk_texture &texture) {
    constexpr int WORDS = LK_NEURONS * LK_WIDTH / 2;
    static_assert(WORDS % Threads == 0 && sizeof net.hidden + sizeof net.output == 4 * WORDS);
    auto *words = reinterpret_cast<uint32_t *>(&net); /* the three matrices, end to end */
#pragma unroll 18
    for (int first = 0; first < WORDS; first += Threads) {
        const int word = first + static_cast<int>(threadIdx.x);
        const int place = word / (8 * WARP) * 8 + word % WARP / 4;
        const int row =
            place < LK_OUTPUT_ROW ? place : LK_OUTPUT_ROW + channel_of_column(place % OUTPUTS);
        const int index = row * LK_WIDTH + word / WARP % 8 * 8 + word % 4 * 2;
        const float scale = texture.weight_scales ? __ldg(&texture.weight_scales[row]) : 1.0f;
        words[word] = pack_halves(scale * lk_stored_weight(texture.weights, Stored, index),
                                  scale * lk_stored_weight(texture.weights, Stored, index + 1));
    }
}

/* Everything but the weights. Ranges are narrowed to `dtype`. */
__device__ __forceinline__ void load_biases_and_ranges(network &net, const lk_texture &texture,
                                                       lk_dtype dtype) {
    const int thread = static_cast<int>(threadIdx.x);
    if (thread < LK_WIDTH) {
        const float *pair =
            &texture.biases[thread / WARP * LK_WIDTH + thread % 8 * 8 + thread / 8 % 4 * 2];
        reinterpret_cast<uint32_t *>(net.hidden_biases)[thread] = pack_halves(pair[0], pair[1]);
    } else if (thread < LK_WIDTH + OUTPUTS) {
        const int channel = thread - LK_WIDTH;
        const lk_channel_range range = lk_range_of(&texture, channel, dtype);
        net.ranges[channel] = make_float4(range.scale, range.bias, range.low, range.high);
        reinterpret_cast<float *>(net.output_biases)[channel % 4 * 4 + channel / 4] =
            texture.biases[LK_OUTPUT_ROW + channel];
    }
}

/* A hidden layer before its activation. */
__device__ __forceinline__ void hidden_layer(hidden_fragment &raw, hidden_fragment &inputs,
                                             const network &net, int layer) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const uint4 biases = net.hidden_biases[layer][lane_index() % 4][half];
        uint32_t *to = &raw[8 * half];
        to[0] = to[1] = biases.x;
        to[2] = to[3] = biases.y;
        to[4] = to[5] = biases.z;
        to[6] = to[7] = biases.w;
    }
    multiply<false>(raw, inputs, net.hidden[layer]);
}

__device__ __forceinline__ void output_layer(output_fragment &outputs, hidden_fragment &inputs,
                                             const network &net) {
    const float4 biases = net.output_biases[lane_index() % 4];
#pragma unroll
    for (int lower = 0; lower < 2; lower++) {
        outputs[output_index(0, lower)] = biases.x;
        outputs[output_index(1, lower)] = biases.y;
        outputs[output_index(2, lower)] = biases.z;
        outputs[output_index(3, lower)] = biases.w;
    }
    multiply<false>(outputs, inputs, net.output);
}

/* lk_gate, lk_hard_gelu and lk_hard_gelu_slope on pairs of float16. */
__device__ __forceinline__ half2 gate(half2 value) {
    return __hfma2_sat(value, __float2half2_rn(1.0f / 3.0f), __float2half2_rn(0.5f));
}

__device__ __forceinline__ void activate(hidden_fragment &values) {
#pragma unroll
    for (int i = 0; i < LK_WIDTH / 4; i++) {
        values[i] = as_bits(__hmul2(as_half2(values[i]), gate(as_half2(values[i]))));
    }
}

__device__ __forceinline__ void activate(hidden_fragment &values, hidden_fragment &slopes) {
#pragma unroll
    for (int i = 0; i < LK_WIDTH / 4; i++) {
        const half2 value = as_half2(values[i]), open = gate(value);
        const half2 inside = __hlt2(__habs2(value), __float2half2_rn(1.5f));
        slopes[i] = as_bits(__hfma2(__hsub2(open, __float2half2_rn(0.5f)), inside, open));
        values[i] = as_bits(__hmul2(value, open));
    }
}

/* Where nodes are loaded, lane n fetches inputs 2n and 2n + 1: the fine grid's, then the coarse. */
struct lane_grid {
    bool is_fine;
    lk_grid grid;
    int feature;
    const void *latents;

    __device__ explicit lane_grid(const lk_texture &texture)
        : is_fine(lane_index() < FINE_PAIRS),
          grid(is_fine ? lk_fine_grid(&texture) : lk_coarse_grid(&texture)),
          feature(2 * (lane_index() % FINE_PAIRS) % grid.features),
          latents(is_fine ? texture.fine : texture.coarse) {}

    /* The cell of this lane's grid that holds a fine cell, along either axis. */
    __device__ int cell(int fine_cell) const {
        return is_fine ? fine_cell : fine_cell >> 1;
    }

    __device__ int index(int column, int row) const {
        return lk_node_index(grid, column, row) + feature;
    }

    __device__ float2 values(int index) const {
        const float *pair = static_cast<const float *>(latents) + index;
        return make_float2(__ldg(pair), __ldg(pair + 1));
    }
};

} // namespace lk::textures

#endif
