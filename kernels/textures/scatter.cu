/* Forward and backward passes on the GPU, over texels that lie anywhere.

   A group of four warps takes 64 texels at a time: a training block for each warp, or one term of
   each of 64 samples. The gradient of the inputs goes back the way that gather.cuh brought them.

   Registers hold the gradients of all weights for the whole launch, and a tile's nodes. Those of
   the taps and offsets are atomic sums, in fixed point when training so that runs repeat. Device
   memory sees an atomic addition per node pair whenever the next texel is in another cell.
   Latency bounds the kernel.

   Spills are allowed: sums and nodes take 150 of a thread's 255 registers. */
#include "textures/backward.cuh"
#include "textures/gather.cuh"
#include "textures/loss.cuh"

namespace {

using namespace lk;
using namespace lk::textures;

constexpr int INPUT_PARAMETERS = LK_BIASES_AT - LK_TAPS_AT; /* taps and offsets */
constexpr float INPUT_FIXED_POINT = 0x1p14f;

struct shared_memory {
    network net;
    gather_tables tables;
    warp_stencils stencils[2 * GROUP_WARPS];
    float gains[OUTPUTS];
    sums_by_warp warp_sums;
    float errors[2 * GROUP_WARPS][2 * LK_MAX_LEVELS];
    tile_memory tiles[1]; /* one for each group */
};

/* Cards with room for two groups have room for the sums of the taps and offsets too, after the
   tiles. On the others those are added up in the block's partial, as float32 sums always are:
   in shared memory, each of their atomic additions is a loop. */
size_t shared_bytes(int threads) {
    return sizeof(shared_memory) +
           (threads / GROUP - 1) * (sizeof(tile_memory) + sizeof(float) * INPUT_PARAMETERS);
}

/* What a warp works with. */
struct workplace {
    shared_memory &shared;
    int group, warp;
    tile_memory &tile;
    warp_stencils &stencils;
    warp_rows &staged;
    float *input_sums; /* [INPUT_PARAMETERS] */
};

template <bool Training> __device__ __forceinline__ void add_pair(float *sums, float2 terms) {
    if constexpr (Training) {
        atomicAdd(reinterpret_cast<int *>(sums), lk_round(terms.x));
        atomicAdd(reinterpret_cast<int *>(sums) + 1, lk_round(terms.y));
    } else {
        add_floats(sums, terms);
    }
}

/* Passes one texel's gradient to its taps and offsets. */
template <bool Training>
__device__ __forceinline__ void add_to_inputs(float *sums, const lane_stencil &mine, half2 gradient,
                                              const half2 (&nodes)[LK_CORNERS]) {
    float2 slope = __half22float2(gradient);
    if constexpr (Training) {
        slope.x = lk_clamp(slope.x * INPUT_FIXED_POINT, -0x1p21f, 0x1p21f);
        slope.y = lk_clamp(slope.y * INPUT_FIXED_POINT, -0x1p21f, 0x1p21f);
    }
    float *own = sums + 2 * lane_index();
    if (mine.level > 0) {
        add_pair<Training>(&own[LK_OFFSETS_AT - LK_TAPS_AT + (mine.level - 1) * LK_WIDTH], slope);
    }
    if (!reads_coarse()) {
#pragma unroll
        for (int c = 0; c < LK_CORNERS; c++) {
            const float2 node = __half22float2(nodes[c]);
            add_pair<Training>(&own[mine.detail * LK_TAP_ROW + c * LK_FINE_INPUTS],
                               make_float2(slope.x * node.x, slope.y * node.y));
        }
    }
}

/* From the gradient of the inputs, in `at.staged`. */
template <bool Training>
__device__ __forceinline__ void scatter_inputs(const workplace &at, const lk_scatter_args &args,
                                               const half2 (&nodes)[WARP_ROWS][LK_CORNERS]) {
    const auto row_at = [](int turn) { return Training ? lk_z_order(turn) : turn; };
    half2 sums[LK_CORNERS] = {};
#pragma unroll
    for (int turn = 0; turn < WARP_ROWS; turn++) {
        const int row = row_at(turn);
        const lane_stencil mine(at.stencils, at.shared.tables, row);
        const half2 gradient = as_half2(at.staged.of_lane(row));
        add_to_inputs<Training>(at.input_sums, mine, gradient, nodes[row]);

        const uint4 bits = at.shared.tables.taps_of(mine.detail);
        const uint32_t taps[] = {bits.x, bits.y, bits.z, bits.w};
        const half2 far = as_half2(mine.detail), near = __hsub2(as_half2(HALF2_ONES), far);
#pragma unroll
        for (int c = 0; c < LK_CORNERS; c++) {
            const half2 bilinear =
                __hmul2(__low2half2(c % 2 ? far : near), __high2half2(c / 2 ? far : near));
            sums[c] = __hfma2(gradient, reads_coarse() ? bilinear : as_half2(taps[c]), sums[c]);
        }
        /* Opposite corners settle the other two. */
        const uint4 here = at.stencils.corners[row][reads_coarse()];
        const uint4 next = at.stencils.corners[row_at((turn + 1) % WARP_ROWS)][reads_coarse()];
        if (turn + 1 == WARP_ROWS || here.x != next.x || here.w != next.w) {
#pragma unroll
            for (int c = 0; c < LK_CORNERS; c++) {
                add_to_latents<Training>(args.latent_gradient, mine.corners[c], sums[c]);
                sums[c] = half2{};
            }
        }
    }
}

/* Both passes over the group's texels. `find_gradient(gradient, outputs)` lies between them. */
template <bool Training, typename FindGradient>
__device__ __forceinline__ void differentiate(const workplace &at, network_sums &total,
                                              const lk_scatter_args &args, lk_texel texel,
                                              FindGradient find_gradient) {
    const network &net = at.shared.net;
    hidden_fragment rows, slopes[2];
    half2 nodes[WARP_ROWS][LK_CORNERS];
    at.stencils.set(at.shared.tables, texel);
    gather_inputs<8>(rows, nodes, at.staged, at.stencils, at.shared.tables, args.texture);
    sync_group(at.group); /* every warp is done with the last tile's memory */
    store_rows(at.tile.inputs[0], at.warp, rows);
    forward_layers(rows, slopes, at.tile, net, at.warp);
    output_fragment outputs, gradient;
    multiply<false>(outputs, rows, net.output);
    find_gradient(gradient, outputs);
    backward_layers(rows, gradient, slopes, at.tile, total, net, at.warp);
#pragma unroll
    for (int i = 0; i < LK_WIDTH / 4; i++) {
        at.staged.of_fragment(i) = rows[i];
    }
    publish_stores();
    sync_group(at.group);
    start_weight_gradients(total, at.tile, at.warp);
    finish_products(total.hidden[0], total.hidden[1], total.output);
    scatter_inputs<Training>(at, args, nodes);
}

__device__ __forceinline__ void train_tile(const workplace &at, network_sums &total,
                                           const lk_scatter_args &args, int tile) {
    const int index = tile * GROUP_WARPS + at.warp;
    const lk_texel block = lk_block_of(&args, index);
    lane_samples samples(lk_level_source(&args, block.level), args.texture.chain.mips[block.level],
                         args.texture.channels, block.x / LK_BLOCK, block.y / LK_BLOCK);
    for (bool &inside : samples.inside) {
        inside &= index < args.batch.count;
    }
    const auto find_gradient = [&](output_fragment &gradient, const output_fragment &outputs) {
        samples.convert(gradient, args.image.dtype);
        const float error = warp_sum(loss_gradient(gradient, outputs, samples.inside, at.shared.net,
                                                   at.shared.gains, args.loss));
        const int texels =
            __reduce_add_sync(ALL_LANES, int{samples.inside[0]} + int{samples.inside[1]}) / 4;
        if (lane_index() < 2) {
            at.shared.errors[threadIdx.x / WARP][2 * block.level + lane_index()] +=
                lane_index() == 0 ? error : static_cast<float>(texels);
        }
#pragma unroll
        for (float &entry : gradient) {
            entry *= args.level_weights[block.level];
        }
    };
    differentiate<true>(at, total, args, lk_block_texel(block, lane_index() % WARP_ROWS),
                        find_gradient);
}

/* The gradient at one term's outputs. Returns that of its weight, for row `lane % 16`. */
__device__ __forceinline__ float
term_gradient(output_fragment &gradient, const output_fragment &outputs,
              const shared_memory &shared, const lk_scatter_args &args, int first, float weight) {
    const int channels = args.texture.channels;
    float to_weights[2];
#pragma unroll
    for (int lower = 0; lower < 2; lower++) {
        const int64_t index = first + lane_index() / 4 + 8 * lower;
        const float own_weight = of_fragment_row(weight, lower);
        float sum = 0.0f;
#pragma unroll
        for (int slot = 0; slot < LANE_CHANNELS; slot++) {
            const int channel = 4 * slot + lane_index() % 4, i = output_index(slot, lower);
            gradient[i] = 0.0f;
            if (index < args.samples.count && channel < channels) {
                const float given =
                    static_cast<const float *>(args.image.data)[index * channels + channel];
                const float value = lk_channel_value(outputs[i], range_of(shared.net, channel));
                const float curved = lk_curved(value, args.curves, channel);
                sum += given * curved;
                gradient[i] = given * shared.gains[channel] * own_weight *
                              lk_curve_slope(value, curved, args.curves, channel);
            }
        }
        sum += __shfl_xor_sync(ALL_LANES, sum, 1);
        sum += __shfl_xor_sync(ALL_LANES, sum, 2);
        to_weights[lower] = __shfl_sync(ALL_LANES, sum, lane_index() % 8 * 4);
    }
    return lane_index() % WARP_ROWS < 8 ? to_weights[0] : to_weights[1];
}

__device__ __forceinline__ void sample_tile(const workplace &at, network_sums &total,
                                            const lk_scatter_args &args, int tile) {
    const lk_samples &samples = args.samples;
    const int levels = args.texture.chain.levels, first = tile * GROUP_ROWS + at.warp * WARP_ROWS;
    const int index = lk_min(first + lane_index() % WARP_ROWS, samples.count - 1);
    float to_place[3] = {};
#pragma unroll 1
    for (int number = 0; number < lk_term_count(samples.filter, levels); number++) {
        const lk_term term = lk_term_of(&samples, at.shared.tables.mips, levels,
                                        lk_place_of(&samples, levels, index), index, number);
        const auto find_gradient = [&](output_fragment &gradient, const output_fragment &outputs) {
            const float to_weight =
                term_gradient(gradient, outputs, at.shared, args, first, term.weight);
#pragma unroll
            for (int i = 0; i < 3; i++) {
                to_place[i] += to_weight * term.slopes[i];
            }
        };
        differentiate<false>(at, total, args, term.texel, find_gradient);
    }
    if (lane_index() < WARP_ROWS && first + lane_index() < samples.count) {
#pragma unroll
        for (int i = 0; i < 3; i++) {
            args.place_gradient[3 * int64_t{index} + i] = to_place[i];
        }
    }
}

template <bool Training>
__device__ __forceinline__ void write_partial(float *partial, const workplace &at,
                                              network_sums &total) {
    const int thread = static_cast<int>(threadIdx.x);
    __syncthreads();
    write_network_sums(partial, total, at.shared.tiles, at.shared.warp_sums, at.group, at.warp);
    for (int i = thread; i < INPUT_PARAMETERS; i += THREADS) {
        const float sum = *static_cast<volatile float *>(&at.input_sums[i]);
        partial[LK_TAPS_AT + i] =
            Training ? static_cast<float>(__float_as_int(sum)) / INPUT_FIXED_POINT : sum;
    }
    __syncthreads(); /* write_network_sums wrote level 0's errors too */
    if (thread < 2 * LK_MAX_LEVELS) {
        float sum = 0.0f;
        for (int w = 0; w < WARPS; w++) {
            sum += at.shared.errors[w][thread];
        }
        partial[LK_ERRORS_AT + thread] = sum;
    }
}

__host__ __device__ int tile_count(const lk_scatter_args &args) {
    return args.samples.uv ? lk_ceil_div(args.samples.count, GROUP_ROWS)
                           : lk_ceil_div(args.batch.count, GROUP_WARPS);
}

template <bool Training>
__global__ __launch_bounds__(THREADS, 1) void scatter_kernel(
    const __grid_constant__ with_partials<lk_scatter_args> args) {
    auto &shared = dynamic_shared<shared_memory>();
    const int group = warp_index() / GROUP_WARPS, warp = warp_index() % GROUP_WARPS;
    float *partial = args.first_partial + blockIdx.x * LK_PARTIAL_FLOATS;
    tile_memory &tile = *(shared.tiles + group);
    static_assert(sizeof tile.input_gradient == GROUP_WARPS * sizeof(warp_rows));
    const workplace at = {shared,
                          group,
                          warp,
                          tile,
                          shared.stencils[warp_index()],
                          reinterpret_cast<warp_rows *>(&tile.input_gradient)[warp],
                          Training && GROUPS > 1 ? reinterpret_cast<float *>(shared.tiles + GROUPS)
                                                 : partial + LK_TAPS_AT};

    for (int i = static_cast<int>(threadIdx.x); i < INPUT_PARAMETERS; i += THREADS) {
        at.input_sums[i] = 0.0f;
    }
    if (lane_index() < 2 * LK_MAX_LEVELS) {
        shared.errors[threadIdx.x / WARP][lane_index()] = 0.0f;
    }
    load_weights<LK_FLOAT32, THREADS>(shared.net, args.texture);
    shared.tables.load(args.texture);
    prepare_backward(shared.net, shared.gains, tile, args.texture, args.loss);

    network_sums total = {};
    const int blocks = static_cast<int>(gridDim.x);
    for (int i = group * blocks + static_cast<int>(blockIdx.x);
         has_work(i, group, tile_count(args)); i += GROUPS * blocks) {
        if constexpr (Training) {
            train_tile(at, total, args, i);
        } else {
            sample_tile(at, total, args, i);
        }
    }
    write_partial<Training>(partial, at, total);
}

template <bool Training> lk_status scatter(const lk_scatter_args &args, lk_target target) {
    launch_shape shape{};
    LK_TRY(resident_shape<scatter_kernel<Training>>(target.device, shared_bytes, &shape));
    return launch_over_tiles(scatter_kernel<Training>, shape, tile_count(args), target, args);
}

} // namespace

lk_status lk_scatter_cuda(const lk_scatter_args *args, lk_target target) {
    return args->samples.uv ? scatter<false>(*args, target) : scatter<true>(*args, target);
}
