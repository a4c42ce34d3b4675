/* Fused decoding on the GPU, of all of a level 0 whose cell is 4.

   Blocks are persistent, and each is one group of four warps. A block takes a patch of 64x16
   texels at a time, and a warp one strip of 16 fine cells in it. The warp unpacks the strip's nodes
   once, then walks along it: a cell's 16 texels are its rows in the group's products.

   Registers hold the taps and all activations. Shared memory holds the weights as float16, each
   warp's nodes, and each warp's last four cells, so that they leave as whole 16-byte words.
   Device memory sees the latents once and the result once; latency bounds the kernel, as
   registers leave room for only three warps a scheduler. */
#include "textures/staging.cuh"

namespace {

using namespace lk;
using namespace lk::textures;

constexpr int STRIP_CELLS = 16, PATCH_WIDTH = STRIP_CELLS * LK_FINE_CELL;
constexpr int PATCH_HEIGHT = GROUP_WARPS * LK_FINE_CELL;
constexpr int LANE_FINE = FINE_PAIRS / 4, LANE_COARSE = LK_COARSE_INPUTS / 8;

/* What lanes 4g + t need of one node. */
struct alignas(16) lane_node {
    uint32_t fine[LANE_FINE], coarse[LANE_COARSE];
};

/* [column][upper or lower row][t]. Column i has the coarse nodes of coarse column (i + 1) / 2. */
using strip_nodes = lane_node[STRIP_CELLS + 1][2][4];

template <lk_dtype Out> struct shared_memory {
    network net;
    strip_nodes nodes[GROUP_WARPS];
    staged_run<Out> staged[GROUP_WARPS];
};

template <bool Packed>
__device__ __forceinline__ void load_strip(strip_nodes &nodes, const lk_texture &texture,
                                           int cell_x, int cell_y) {
    const lane_grid mine(texture);
    const int lane = lane_index();
    const int row_length = mine.grid.columns * mine.grid.features;
    const int starts[] = {mine.index(0, mine.cell(cell_y)), mine.index(0, mine.cell(cell_y) + 1)};
    const int strides[] = {mine.grid.features, mine.is_fine ? mine.grid.features : 0};
    int offset = mine.cell(cell_x) * mine.grid.features;
    uint32_t pairs[STRIP_CELLS + 1][2];
#pragma unroll
    for (int i = 0; i <= STRIP_CELLS; i++) {
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const unsigned index = starts[row] + offset;
            if constexpr (Packed) {
                pairs[i][row] = __ldg(static_cast<const uint8_t *>(texture.latents) + index / 2);
            } else {
                pairs[i][row] = as_bits(__float22half2_rn(latent_pair(texture, index)));
            }
        }
        offset += strides[i % 2];
        offset = offset < row_length ? offset : 0;
    }
#pragma unroll
    for (int i = 0; i < 2 * (STRIP_CELLS + 1); i++) {
        const uint32_t pair = pairs[i / 2][i % 2];
        reinterpret_cast<uint32_t *>(&nodes[i / 2][i % 2][lane % 4])[lane / 4] =
            Packed ? unpack_pair(pair) : pair;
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

/* Walks along a run's cells, keeping the nodes that one shares with the next. */
struct interpolator {
    const lane_node *column; /* this lane's part of the run's first node */
    lane_node left[2];
    half2 coarse[2][LANE_COARSE], coarse_slope[2][LANE_COARSE];

    __device__ const lane_node &node(int cell, int row) const {
        return column[(2 * cell + row) * 4];
    }

    __device__ interpolator(const strip_nodes &nodes, int first_cell)
        : column(&nodes[first_cell][0][lane_index() % 4]), left{node(0, 0), node(0, 1)}, coarse{},
          coarse_slope{} {}

    /* Call for cells 0, 1, 2 and 3 in turn. */
    __device__ __forceinline__ void inputs_of(hidden_fragment &inputs, int cell,
                                              const lane_taps &taps,
                                              const coarse_fractions &fractions) {
        const lane_node right[] = {node(cell + 1, 0), node(cell + 1, 1)};
#pragma unroll
        for (int i = 0; i < 2 * LANE_FINE; i++) {
            const auto &weights = taps.fine[i % 2];
            const int j = i / 2;
            half2 sum = __hmul2(weights[0][j], as_half2(left[0].fine[j]));
            sum = __hfma2(weights[2][j], as_half2(left[1].fine[j]), sum);
            sum = __hfma2(weights[1][j], as_half2(right[0].fine[j]), sum);
            inputs[i] = as_bits(__hfma2(weights[3][j], as_half2(right[1].fine[j]), sum));
        }
#pragma unroll
        for (int j = 0; j < LANE_COARSE; j++) {
            half2 across[2];
#pragma unroll
            for (int row = 0; row < 2; row++) {
                if (cell % 2 == 0) {
                    coarse[row][j] = as_half2(left[row].coarse[j]);
                    coarse_slope[row][j] = __hsub2(as_half2(right[row].coarse[j]), coarse[row][j]);
                }
                across[row] =
                    __hfma2(coarse_slope[row][j], fractions.right[cell % 2], coarse[row][j]);
            }
#pragma unroll
            for (int lower = 0; lower < 2; lower++) {
                inputs[2 * (LANE_FINE + j) + lower] = as_bits(
                    __hfma2(__hsub2(across[1], across[0]), fractions.down[lower], across[0]));
            }
        }
        left[0] = right[0];
        left[1] = right[1];
    }
};

/* While the tensor cores work on one cell, the warp stages the last and interpolates the next. */
template <lk_dtype Out>
__device__ __forceinline__ void decode_run(staged_run<Out> &staged, const network &net,
                                           interpolator walk, const lane_taps &taps,
                                           const coarse_fractions &fractions, int channels) {
    hidden_fragment inputs, raw, hidden;
    output_fragment outputs;
    walk.inputs_of(inputs, 0, taps, fractions);
#pragma unroll
    for (int cell = 0; cell < RUN_CELLS; cell++) {
        const lane_ranges ranges(net); /* before the product takes shared memory's bandwidth */
        start_product<false>(raw, inputs, net.hidden[0]);
        if (cell > 0) {
            stage_cell(staged, outputs, ranges, cell - 1, channels);
        }
        finish_products(raw);
        activate(hidden, raw);
        start_product<false>(raw, hidden, net.hidden[1]);
        if (cell + 1 < RUN_CELLS) {
            walk.inputs_of(inputs, cell + 1, taps, fractions);
            pin(inputs);
        }
        finish_products(raw);
        activate(hidden, raw);
        multiply<false>(outputs, hidden, net.output);
    }
    stage_cell(staged, outputs, lane_ranges(net), RUN_CELLS - 1, channels);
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
    load_network<GROUP>(shared.net, texture, Out);

    const int columns = lk_ceil_div(args.region.width, PATCH_WIDTH);
    const int patches = columns * lk_ceil_div(args.region.height, PATCH_HEIGHT);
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
        for (int run = 0; run < PATCH_WIDTH && x + run < args.region.width; run += RUN_WIDTH) {
            const run_area area = {x + run, y, lk_min(RUN_WIDTH, args.region.width - x - run),
                                   args.region.height - y};
            if constexpr (Measure) {
                prefetch_source(args.source, area);
            }
            decode_run(shared.staged[warp], shared.net, {shared.nodes[warp], run / LK_FINE_CELL},
                       taps, fractions, texture.channels);
            __syncwarp();
            write_run(args.out, shared.staged[warp], area, texture.channels);
            if constexpr (Measure) {
                error += run_error(args, shared.staged[warp], area, share);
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
    shape.blocks = lk_min(shape.blocks, lk_ceil_div(args.region.width, PATCH_WIDTH) *
                                            lk_ceil_div(args.region.height, PATCH_HEIGHT));
    return launch(decode_kernel<Out, Measure>, shape, target, args);
}

template <lk_dtype Out> lk_status decode_to(const lk_texture_decode_args &args, lk_target target) {
    return args.source.data ? decode_as<Out, true>(args, target)
                            : decode_as<Out, false>(args, target);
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
