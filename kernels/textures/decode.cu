/* Fused decoding on the GPU.

   Blocks are persistent, and each is one group of four warps. A block takes a patch of 64x16
   texels at a time, and a warp one strip of 16 fine cells in it. The warp unpacks the strip's nodes
   once, then walks along it: a cell's 16 texels are its rows in the group's products.

   Registers hold the taps and all activations. Shared memory holds the weights as float16, each
   warp's nodes, and each warp's last four cells, so that they leave as whole 16-byte words.
   Device memory sees the latents once and the result once; tensor cores and instruction issue
   bound the kernel, not bytes. */
#include "textures/network.cuh"

namespace {

using namespace lk;
using namespace lk::textures;

constexpr int STRIP_CELLS = 16, PATCH_WIDTH = STRIP_CELLS * LK_FINE_CELL;
constexpr int PATCH_HEIGHT = GROUP_WARPS * LK_FINE_CELL;
constexpr int RUN_CELLS = 4, RUN_WIDTH = RUN_CELLS * LK_FINE_CELL; /* staged before a write */
constexpr int LANE_FINE = FINE_PAIRS / 4, LANE_COARSE = LK_COARSE_INPUTS / 8;

/* What lanes 4g + t need of one node. */
struct alignas(16) lane_node {
    uint32_t fine[LANE_FINE], coarse[LANE_COARSE];
};

/* [column][upper or lower row][t]. Column i has the coarse nodes of coarse column i / 2. */
using strip_nodes = lane_node[STRIP_CELLS + 1][2][4];

template <lk_dtype Out> struct shared_memory {
    static constexpr int SAMPLE_BYTES = Out == LK_UINT8 ? 1 : Out == LK_FLOAT32 ? 4 : 2;
    network net;
    strip_nodes nodes[GROUP_WARPS];
    uint4 staged[GROUP_WARPS][LK_FINE_CELL * RUN_WIDTH * OUTPUTS * SAMPLE_BYTES / 16];
};

/* Two codes to their values: as the low bits of a float16, a code counts from 1024, and four bits
   up from 64. */
__device__ __forceinline__ uint32_t unpack_pair(uint32_t codes) {
    const half2 shifted = as_half2((codes * 0x10001u & 0x00f0000fu) | 0x54006400u);
    return as_bits(__hfma2(__hsub2(shifted, __floats2half2_rn(1024.0f, 64.0f)),
                           __float2half2_rn(LK_LATENT_STEP), __float2half2_rn(-LK_LATENT_LIMIT)));
}

template <bool Packed>
__device__ __forceinline__ void load_strip(strip_nodes &nodes, const lk_texture &texture,
                                           int cell_x, int cell_y) {
    const lane_grid mine(texture);
    const int lane = lane_index();
#pragma unroll 1
    for (int row = 0; row < 2; row++) {
        uint32_t pairs[STRIP_CELLS + 1];
#pragma unroll
        for (int i = 0; i <= STRIP_CELLS; i++) {
            const int index = mine.index(mine.cell(cell_x + i), mine.cell(cell_y) + row);
            if constexpr (Packed) {
                pairs[i] = __ldg(static_cast<const uint8_t *>(mine.latents) + (index >> 1));
            } else {
                pairs[i] = as_bits(__float22half2_rn(mine.values(index)));
            }
        }
#pragma unroll
        for (int i = 0; i <= STRIP_CELLS; i++) {
            reinterpret_cast<uint32_t *>(&nodes[i][row][lane % 4])[lane / 4] =
                Packed ? unpack_pair(pairs[i]) : pairs[i];
        }
    }
}

/* The taps of this lane's two texels. */
struct lane_taps {
    half2 fine[2][LK_CORNERS][LANE_FINE];

    __device__ explicit lane_taps(const float *taps) {
#pragma unroll
        for (int i = 0; i < 2 * LK_CORNERS * LANE_FINE; i++) {
            const int lower = i / (LK_CORNERS * LANE_FINE), corner = i / LANE_FINE % LK_CORNERS;
            const int position = lane_index() / 4 + 8 * lower, j = i % LANE_FINE;
            const float *pair = &taps[(position * LK_CORNERS + corner) * LK_FINE_INPUTS + 8 * j +
                                      lane_index() % 4 * 2];
            fine[lower][corner][j] = __floats2half2_rn(pair[0], pair[1]);
        }
    }
};

/* Where this lane's texels lie in their coarse cell, as fractions of it. */
struct coarse_fractions {
    half2 right[2]; /* in an even and an odd fine cell */
    half2 down[2];  /* for the upper and the lower texel */

    __device__ explicit coarse_fractions(int cell_y) {
        const int x = lane_index() / 4 % LK_FINE_CELL;
        const int y = cell_y % 2 * LK_FINE_CELL + lane_index() / 16;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            right[i] = __float2half2_rn((x + LK_FINE_CELL * i + 0.5f) / LK_COARSE_CELL);
            down[i] = __float2half2_rn((y + 2 * i + 0.5f) / LK_COARSE_CELL);
        }
    }
};

__device__ __forceinline__ half2 lerp(half2 from, half2 to, half2 fraction) {
    return __hfma2(__hsub2(to, from), fraction, from);
}

/* Inputs of cell `even + odd` of the strip. */
__device__ __forceinline__ void interpolate(hidden_fragment &inputs, const strip_nodes &nodes,
                                            int even, int odd, const lane_taps &taps,
                                            const coarse_fractions &fractions) {
    const int t = lane_index() % 4;
#pragma unroll
    for (int corner = 0; corner < LK_CORNERS; corner++) {
        const lane_node node = nodes[even + odd + corner % 2][corner / 2][t];
#pragma unroll
        for (int i = 0; i < 2 * LANE_FINE; i++) {
            const half2 tap = taps.fine[i % 2][corner][i / 2], value = as_half2(node.fine[i / 2]);
            inputs[i] = as_bits(corner == 0 ? __hmul2(tap, value)
                                            : __hfma2(tap, value, as_half2(inputs[i])));
        }
    }
#pragma unroll
    for (int j = 0; j < LANE_COARSE; j++) {
        half2 across[2];
#pragma unroll
        for (int row = 0; row < 2; row++) {
            across[row] = lerp(as_half2(nodes[even][row][t].coarse[j]),
                               as_half2(nodes[even + 2][row][t].coarse[j]), fractions.right[odd]);
        }
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            inputs[2 * (LANE_FINE + j) + lower] =
                as_bits(lerp(across[0], across[1], fractions.down[lower]));
        }
    }
}

/* Staged texels are [LK_FINE_CELL][RUN_WIDTH][channels], as in the image. */
template <lk_dtype Out>
__device__ __forceinline__ void stage_cell(void *staged, const output_fragment &outputs,
                                           const network &net, int cell, int channels) {
    const int lane = lane_index();
    const int texel = lane / 16 * RUN_WIDTH + cell * LK_FINE_CELL + lane / 4 % LK_FINE_CELL;
#pragma unroll
    for (int slot = 0; slot < LANE_CHANNELS; slot++) {
        const int channel = 4 * slot + lane % 4;
        if (channel < channels) {
            const lk_channel_range range = range_of(net, channel);
#pragma unroll
            for (int lower = 0; lower < 2; lower++) {
                const float value = lk_channel_value(outputs[output_index(slot, lower)], range);
                lk_store_sample(staged, Out, (texel + 2 * lower * RUN_WIDTH) * channels + channel,
                                lk_float_to_sample(Out, value));
            }
        }
    }
}

/* The staged texels that lie inside the image. */
struct run_area {
    int x, y, width, height;
};

/* Eight lanes write each row. */
template <lk_dtype Out>
__device__ __forceinline__ void write_run(const lk_image &out, const uint4 *staged, run_area area,
                                          int channels) {
    constexpr int BYTES = shared_memory<Out>::SAMPLE_BYTES;
    const int row = lane_index() / 8, first = lane_index() % 8, words = channels * BYTES;
    if (row >= area.height) {
        return;
    }
    char *to = static_cast<char *>(out.data) +
               BYTES * ((area.y + row) * out.row_stride + area.x * channels);
    const uint4 *from = staged + row * words;
    if (area.width == RUN_WIDTH && reinterpret_cast<uintptr_t>(to) % sizeof(uint4) == 0) {
#pragma unroll
        for (int i = 0; i < OUTPUTS * BYTES; i += 8) {
            if (first + i < words) {
                reinterpret_cast<uint4 *>(to)[first + i] = from[first + i];
            }
        }
    } else {
#pragma unroll 1
        for (int i = first; i < area.width * channels; i += 8) {
            lk_store_sample(to, Out, i, lk_load_sample(from, Out, i));
        }
    }
}

/* For the error, a lane owns one channel of every `step`-th column, starting at `first`. */
struct lane_share {
    int channel, first, step;

    __device__ explicit lane_share(int channels)
        : channel(lane_index() % channels), first(lane_index() / channels), step(WARP / channels) {
        first = first < step ? first : RUN_WIDTH;
    }
};

template <lk_dtype Out, lk_dtype Source>
__device__ __forceinline__ float squared_error_as(const lk_texture_decode_args &args,
                                                  const void *staged, run_area area,
                                                  lane_share share) {
    lk_image source = args.source;
    source.dtype = Source;
    const int channels = args.texture.channels;
    const bool masked = args.mask_channel >= 0 && share.channel != args.mask_channel;
    float sum = 0.0f;
#pragma unroll 1
    for (int x = share.first; x < area.width; x += share.step) {
        float expected[LK_FINE_CELL];
        bool counted[LK_FINE_CELL];
#pragma unroll
        for (int y = 0; y < LK_FINE_CELL; y++) {
            counted[y] = y < area.height;
            expected[y] =
                counted[y] ? lk_image_read(&source, area.x + x, area.y + y, share.channel) : 0.0f;
        }
        if (masked) {
#pragma unroll
            for (int y = 0; y < LK_FINE_CELL; y++) {
                counted[y] = counted[y] &&
                             lk_image_read(&source, area.x + x, area.y + y, args.mask_channel) != 0;
            }
        }
#pragma unroll
        for (int y = 0; y < LK_FINE_CELL; y++) {
            const int at = (y * RUN_WIDTH + x) * channels + share.channel;
            const float error = lk_sample_to_float(Out, lk_load_sample(staged, Out, at)) - expected[y];
            sum += counted[y] ? error * error : 0.0f;
        }
    }
    return sum;
}

template <lk_dtype Out>
__device__ __forceinline__ float squared_error(const lk_texture_decode_args &args,
                                               const void *staged, run_area area,
                                               lane_share share) {
    switch (args.source.dtype) {
    case LK_UINT8:
        return squared_error_as<Out, LK_UINT8>(args, staged, area, share);
    case LK_UINT16:
        return squared_error_as<Out, LK_UINT16>(args, staged, area, share);
    case LK_FLOAT16:
        return squared_error_as<Out, LK_FLOAT16>(args, staged, area, share);
    default:
        return squared_error_as<Out, LK_FLOAT32>(args, staged, area, share);
    }
}

/* Starts the run's source on its way while the run is decoded. */
__device__ __forceinline__ void prefetch_source(const lk_image &source, run_area area) {
    const int x = lane_index() % 8 * 2, y = lane_index() / 8;
    if (x < area.width && y < area.height) {
        prefetch(static_cast<const char *>(source.data) +
                 lk_sample_bytes(source.dtype) * lk_image_offset(&source, area.x + x, area.y + y, 0));
    }
}

/* Adds the block's errors to the result. Reuses the nodes' memory. */
__device__ __forceinline__ void report_errors(const lk_texture_decode_args &args, double *sums,
                                              double sum) {
    const int thread = static_cast<int>(threadIdx.x), channels = args.texture.channels;
    __syncthreads();
    sums[thread] = sum;
    __syncthreads();
    if (thread < channels && (args.valid_channels >> thread & 1) != 0) {
        double total = 0.0;
        for (int warp = 0; warp < GROUP_WARPS; warp++) {
            for (int lane = thread; lane < WARP; lane += channels) {
                total += sums[warp * WARP + lane];
            }
        }
        atomicAdd(&args.mse[thread], total / (args.texture.width * args.texture.height));
    }
}

__device__ __forceinline__ void load_network(network &net, const lk_texture &texture,
                                             lk_dtype dtype) {
    switch (texture.weight_dtype) {
    case LK_INT8:
        load_weights<LK_INT8, GROUP>(net, texture);
        break;
    case LK_E4M3:
        load_weights<LK_E4M3, GROUP>(net, texture);
        break;
    case LK_FLOAT16:
        load_weights<LK_FLOAT16, GROUP>(net, texture);
        break;
    default:
        load_weights<LK_FLOAT32, GROUP>(net, texture);
    }
    load_biases_and_ranges(net, texture, dtype);
    publish_stores();
    __syncthreads();
}

/* Blocks that share a multiprocessor: enough to keep its tensor cores busy, on an H100, while
   others interpolate or activate. */
constexpr int RESIDENT_BLOCKS = LK_HAS_WGMMA ? 3 : 2;

template <lk_dtype Out, bool Measure>
__global__ __launch_bounds__(GROUP, RESIDENT_BLOCKS) void decode_kernel(
    const __grid_constant__ lk_texture_decode_args args) {
    auto &shared = dynamic_shared<shared_memory<Out>>();
    const lk_texture &texture = args.texture;
    const int warp = warp_index();
    const lane_taps taps(texture.taps);
    const coarse_fractions fractions(warp);
    const lane_share share(texture.channels);
    load_network(shared.net, texture, Out);

    const int columns = lk_ceil_div(texture.width, PATCH_WIDTH);
    const int patches = columns * lk_ceil_div(texture.height, PATCH_HEIGHT);
    double error = 0.0;
    for (int patch = static_cast<int>(blockIdx.x); patch < patches;
         patch += static_cast<int>(gridDim.x)) {
        const int x = patch % columns * PATCH_WIDTH;
        const int y = patch / columns * PATCH_HEIGHT + warp * LK_FINE_CELL;
        if (texture.packed) {
            load_strip<true>(shared.nodes[warp], texture, x / LK_FINE_CELL, y / LK_FINE_CELL);
        } else {
            load_strip<false>(shared.nodes[warp], texture, x / LK_FINE_CELL, y / LK_FINE_CELL);
        }
        __syncwarp();

#pragma unroll 1
        for (int run = 0; run < PATCH_WIDTH && x + run < texture.width; run += RUN_WIDTH) {
            const run_area area = {x + run, y, lk_min(RUN_WIDTH, texture.width - x - run),
                                   texture.height - y};
            if constexpr (Measure) {
                prefetch_source(args.source, area);
            }
#pragma unroll
            for (int cell = 0; cell < RUN_CELLS; cell++) {
                hidden_fragment inputs, hidden;
                output_fragment outputs;
                interpolate(inputs, shared.nodes[warp], run / LK_FINE_CELL + cell / 2 * 2, cell % 2,
                            taps, fractions);
                hidden_layer(hidden, inputs, shared.net, 0);
                activate(hidden);
                hidden_layer(inputs, hidden, shared.net, 1);
                activate(inputs);
                output_layer(outputs, inputs, shared.net);
                stage_cell<Out>(shared.staged[warp], outputs, shared.net, cell, texture.channels);
            }
            __syncwarp();
            write_run<Out>(args.out, shared.staged[warp], area, texture.channels);
            if constexpr (Measure) {
                error += squared_error<Out>(args, shared.staged[warp], area, share);
            }
            __syncwarp();
        }
    }
    if constexpr (Measure) {
        report_errors(args, reinterpret_cast<double *>(shared.nodes), error);
    }
}

template <lk_dtype Out, bool Measure>
lk_status decode_as(const lk_texture_decode_args &args, lk_target target) {
    launch_shape shape{};
    LK_TRY((resident_shape<decode_kernel<Out, Measure>>(
        target.device, [](int) { return sizeof(shared_memory<Out>); }, &shape)));
    shape.blocks = lk_min(shape.blocks, lk_ceil_div(args.texture.width, PATCH_WIDTH) *
                                            lk_ceil_div(args.texture.height, PATCH_HEIGHT));
    return launch(decode_kernel<Out, Measure>, shape, target, args);
}

template <lk_dtype Out> lk_status decode_to(const lk_texture_decode_args &args, lk_target target) {
    return args.source.data ? decode_as<Out, true>(args, target) : decode_as<Out, false>(args, target);
}

} // namespace

lk_status lk_decode_cuda(const lk_texture_decode_args *args, lk_target target) {
    switch (args->out.dtype) {
    case LK_UINT8:
        return decode_to<LK_UINT8>(*args, target);
    case LK_UINT16:
        return decode_to<LK_UINT16>(*args, target);
    case LK_FLOAT16:
        return decode_to<LK_FLOAT16>(*args, target);
    default:
        return decode_to<LK_FLOAT32>(*args, target);
    }
}
