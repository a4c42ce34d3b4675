/* The network's backward pass on the GPU, for a group's *tile* of 64 texels, and the sums of its
   weights' gradients, which stay in registers for a whole launch. */
#ifndef LK_TEXTURES_BACKWARD_CUH
#define LK_TEXTURES_BACKWARD_CUH

#include "textures/network.cuh"

namespace lk::textures {

/* Two groups need more shared memory than some cards have. */
constexpr int GROUPS = LK_HAS_WGMMA ? 2 : 1, THREADS = GROUPS * GROUP, WARPS = THREADS / WARP;

/* A layer's inputs are followed by columns of ones, whose weight gradient is the bias gradient. */
constexpr int PADDED_WIDTH = LK_WIDTH + 8;

struct tile_memory {
    matrix<GROUP_ROWS, PADDED_WIDTH> inputs[2];
    matrix<GROUP_ROWS, LK_WIDTH> last_inputs, raw_gradients[2], input_gradient;
    matrix<GROUP_ROWS, OUTPUTS> output_gradient;
};

using sums_by_warp = float[2 * GROUP_WARPS][OUTPUTS + 2]; /* output biases, squared error, texels */

struct network_sums {
    float hidden[2][PADDED_WIDTH / 2]; /* [neuron][input] */
    float output[OUTPUTS / 2];         /* [input][output column] */
    float output_biases[LANE_CHANNELS];
    float squared_error; /* of level 0 */
    int texels;
};

/* Everything but the weights; it ends with a barrier. */
__device__ __forceinline__ void prepare_backward(network &net, float *gains, tile_memory &tile,
                                                 const lk_texture &texture, const lk_loss &loss) {
    const int thread = static_cast<int>(threadIdx.x);
    load_biases_and_ranges(net, texture, LK_FLOAT32);
    if (thread < OUTPUTS) {
        gains[thread] = loss.gains && thread < texture.channels ? loss.gains[thread] : 0;
    }
    for (int row = thread % GROUP / WARP; row < GROUP_ROWS / 8; row += GROUP_WARPS) {
        for (auto &inputs : tile.inputs) {
            inputs.blocks[row][LK_WIDTH / 8][lane_index()] = HALF2_ONES;
        }
    }
    publish_stores();
    __syncthreads();
}

/* Turns `rows` from the network's inputs into those of its last layer. */
__device__ __forceinline__ void forward_layers(hidden_fragment &rows, hidden_fragment (&slopes)[2],
                                               tile_memory &tile, const network &net, int warp) {
    hidden_fragment raw;
    multiply<false>(raw, rows, net.hidden[0]);
    find_slopes(slopes[0], raw);
    activate(rows, raw);
    store_rows(tile.inputs[1], warp, rows);
    multiply<false>(raw, rows, net.hidden[1]);
    find_slopes(slopes[1], raw);
    activate(rows, raw);
    store_rows(tile.last_inputs, warp, rows);
}

__device__ __forceinline__ void backward_activation(hidden_fragment &gradient,
                                                    const hidden_fragment &slopes) {
#pragma unroll
    for (int i = 0; i < LK_WIDTH / 4; i++) {
        const half2 pair = as_half2(gradient[i]);
        gradient[i] = as_bits(__hfma2(pair, as_half2(slopes[i]), pair));
    }
}

/* From the gradient at the output to that of the inputs, in `rows`. */
__device__ __forceinline__ void backward_layers(hidden_fragment &rows,
                                                const output_fragment &gradient,
                                                const hidden_fragment (&slopes)[2],
                                                tile_memory &tile, network_sums &total,
                                                const network &net, int warp) {
    uint32_t halves[OUTPUTS / 4];
#pragma unroll
    for (int i = 0; i < OUTPUTS / 4; i++) {
        halves[i] = lk_pack_halves(gradient[2 * i], gradient[2 * i + 1]);
        total.output_biases[i] += gradient[output_index(i, 0)] + gradient[output_index(i, 1)];
    }
    store_rows(tile.output_gradient, warp, halves);

    hidden_fragment lower;
    multiply<true>(rows, halves, net.output);
    backward_activation(rows, slopes[1]);
    store_rows(tile.raw_gradients[1], warp, rows);
    multiply<true>(lower, rows, net.hidden[1]);
    backward_activation(lower, slopes[0]);
    store_rows(tile.raw_gradients[0], warp, lower);
    multiply<true>(rows, lower, net.hidden[0]);
}

/* After a barrier of the group. */
__device__ __forceinline__ void start_weight_gradients(network_sums &total, const tile_memory &tile,
                                                       int warp) {
    start_outer_product(total.hidden[0], tile.raw_gradients[0], tile.inputs[0], warp);
    start_outer_product(total.hidden[1], tile.raw_gradients[1], tile.inputs[1], warp);
    start_outer_product(total.output, tile.last_inputs, tile.output_gradient, warp);
}

/* To an aligned pair in device memory. */
__device__ __forceinline__ void add_floats(float *sums, float2 terms) {
#if __CUDA_ARCH__ >= 900
    atomicAdd(reinterpret_cast<float2 *>(sums), terms);
#else
    atomicAdd(sums, terms.x);
    atomicAdd(sums + 1, terms.y);
#endif
}

template <bool Training>
__device__ __forceinline__ void add_to_latents(void *gradient, int index, half2 pair) {
    const float2 terms = __half22float2(pair);
    if constexpr (Training) {
        atomicAdd(static_cast<unsigned long long *>(gradient) + (index >> 1),
                  lk_join_fixed(lk_fixed_gradient(terms.x), lk_fixed_gradient(terms.y)));
    } else {
        add_floats(static_cast<float *>(gradient) + index, terms);
    }
}

/* Adds up the sums of a block's threads, and writes them in the order of the parameter vector. It
   follows a barrier, holds one, and overwrites the second group's tile. */
__device__ __forceinline__ void write_network_sums(float *partial, network_sums &total,
                                                   tile_memory *tiles, sums_by_warp &by_warp,
                                                   int group, int warp) {
    const int thread = static_cast<int>(threadIdx.x), lane = lane_index();
    const int g = lane / 4, t = lane % 4;
    constexpr int HIDDEN = PADDED_WIDTH / 2;
    auto *weight_sums = reinterpret_cast<float (*)[GROUP]>(&tiles[GROUPS - 1]);
    static_assert((2 * HIDDEN + OUTPUTS / 2) * sizeof *weight_sums <= sizeof(tile_memory));
    const auto weight_sum = [&](int i) -> float & {
        return i < 2 * HIDDEN ? total.hidden[i / HIDDEN][i % HIDDEN] : total.output[i - 2 * HIDDEN];
    };

    if (group == 1) {
#pragma unroll
        for (int i = 0; i < 2 * HIDDEN + OUTPUTS / 2; i++) {
            weight_sums[i][thread % GROUP] = weight_sum(i);
        }
    }
    float *warp_sums = by_warp[thread / WARP];
#pragma unroll
    for (int slot = 0; slot < LANE_CHANNELS; slot++) {
        const float sum = warp_sum(total.output_biases[slot], 4);
        if (g == 0) {
            warp_sums[4 * slot + t] = sum;
        }
    }
    const float squared_error = warp_sum(total.squared_error);
    const float texels = warp_sum(static_cast<float>(total.texels), 4);
    if (lane == 0) {
        warp_sums[OUTPUTS] = squared_error;
        warp_sums[OUTPUTS + 1] = texels;
    }
    __syncthreads();

    if (group == 0) {
#pragma unroll
        for (int i = 0; GROUPS > 1 && i < 2 * HIDDEN + OUTPUTS / 2; i++) {
            weight_sum(i) += weight_sums[i][thread];
        }
#pragma unroll
        for (int i = 0; i < 2 * HIDDEN; i += 2) {
            const int row = i / HIDDEN * LK_WIDTH + 16 * warp + g + i % 4 * 4;
            const int column = i % HIDDEN / 4 * 8 + 2 * t;
            if (i % HIDDEN < LK_WIDTH / 2) {
                *reinterpret_cast<float2 *>(&partial[row * LK_WIDTH + column]) =
                    make_float2(weight_factor(i / HIDDEN) * weight_sum(i),
                                weight_factor(i / HIDDEN) * weight_sum(i + 1));
            } else if (t == 0) {
                partial[LK_BIASES_AT + row] = bias_factor(i / HIDDEN) * weight_sum(i);
            }
        }
#pragma unroll
        for (int i = 0; i < OUTPUTS / 2; i++) {
            const int row = LK_OUTPUT_ROW + channel_of_column(i / 4 * 8 + 2 * t + i % 2);
            partial[row * LK_WIDTH + 16 * warp + g + i / 2 % 2 * 8] =
                weight_factor(2) * total.output[i];
        }
    }
    if (thread < OUTPUTS + 2) {
        float sum = 0.0f;
        for (int w = 0; w < WARPS; w++) {
            sum += by_warp[w][thread];
        }
        partial[LK_BIASES_AT + LK_OUTPUT_ROW + thread] = sum;
    }
}

/* Whether the group with that tile goes round again. It does while the block's first group has a
   tile, if need be on texels that do not count, so that all threads pass equally many barriers.
   Otherwise racecheck loses track of the block's later barriers, and reports races across them. */
__device__ __forceinline__ bool has_work(int tile, int group, int tiles) {
    return tile - group * static_cast<int>(gridDim.x) < tiles;
}

template <typename Args> struct with_partials : Args {
    float *first_partial;
};

/* Launches at most `shape`, and appends a partial for each block. */
template <typename Args>
lk_status launch_over_tiles(void (*kernel)(with_partials<Args>), launch_shape shape, int tiles,
                            lk_target target, const Args &args) {
    shape.blocks =
        lk_min(lk_min(shape.blocks, LK_MAX_PARTIALS), lk_ceil_div(tiles, shape.threads / GROUP));
    return launch(kernel, shape, target,
                  with_partials<Args>{args, lk_append_partials(args.partials, shape.blocks)});
}

} // namespace lk::textures

#endif
