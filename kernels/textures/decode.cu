/* Fused decoding on the GPU, of all of a level 0 whose cell is 4.

   Blocks are persistent. A group of four warps takes a patch of 64x16 texels at a time, and a warp
   one strip of 16 fine cells in it. The warp unpacks the strip's nodes once, then walks along it: a
   cell's 16 texels are its rows in the group's products.

   Registers hold the taps and two cells' activations. Shared memory holds the weights as float16,
   each warp's nodes, and each warp's last four cells, so that they leave as whole 16-byte words.
   Device memory sees the latents once and the result once. The tensor cores bound the kernel,
   together with the instructions around them, which overlap their work only in part.

   Spills are allowed: measuring the error takes a few words more than three groups have registers
   for, and they are read once a run. */
#include "textures/run_error.cuh"

namespace {

using namespace lk;
using namespace lk::textures;

constexpr int MOST_GROUPS = 3; /* measured on an H100, whose registers have no room for a fourth */
/* Other cards have less shared memory. */
template <bool Measure> constexpr int GROUPS = LK_HAS_WGMMA ? MOST_GROUPS : Measure ? 1 : 2;

constexpr int STRIP_CELLS = 16, PATCH_WIDTH = STRIP_CELLS * LK_FINE_CELL;
constexpr int PATCH_HEIGHT = GROUP_WARPS * LK_FINE_CELL;
constexpr int LANE_COARSE = LK_COARSE_INPUTS / 8;

/* What lanes 4g + t need of one node. */
struct alignas(16) lane_node {
    uint32_t fine[LANE_FINE], coarse[LANE_COARSE];
};

/* [column][upper or lower row][t]. Column i has the coarse nodes of coarse column (i + 1) / 2. */
using strip_nodes = lane_node[STRIP_CELLS + 1][2][4];

/* [corner and pair][position][t] */
using tap_table = uint32_t[LK_CORNERS * LANE_FINE][LK_CELL_TEXELS][4];

template <lk_dtype Out, bool Measure> struct warp_memory {
    strip_nodes nodes;
    staged_run<Out> runs[1 + Measure]; /* the result, and a copy of the source */
};

template <lk_dtype Out, bool Measure> struct shared_memory {
    network net;
    tap_table taps;
    double errors[MOST_GROUPS * GROUP]; /* of each thread */
    warp_memory<Out, Measure> warps[1]; /* one for each */
};

struct decode_args : lk_texture_decode_args {
    bool source_has_words; /* and no mask */
};

enum class stored { values, codes, narrow_codes };

/* Places count pairs of values, bytes of codes, or nibbles where codes may be narrow. */
template <stored Kind>
__device__ __forceinline__ void load_strip(strip_nodes &nodes, const lk_texture &texture,
                                           int cell_x, int cell_y) {
    const lane_grid mine(texture);
    const auto *codes = static_cast<const uint8_t *>(texture.latents);
    const int lane = lane_index(), units = Kind == stored::narrow_codes ? mine.grid.bits / 2 : 1;
    const unsigned stride = mine.grid.features / 2 * units, row_length = mine.grid.columns * stride;
    const unsigned strides[] = {stride, mine.is_fine ? stride : 0};
    unsigned starts[2], offset = mine.cell(cell_x) * stride;
#pragma unroll
    for (int row = 0; row < 2; row++) {
        const int index = mine.index(0, mine.cell(cell_y) + row);
        starts[row] = Kind == stored::narrow_codes ? lk_pair_nibble(mine.grid, index) : index >> 1;
    }
    uint32_t pairs[STRIP_CELLS + 1][2];
#pragma unroll
    for (int i = 0; i <= STRIP_CELLS; i++) {
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const unsigned place = starts[row] + offset;
            if constexpr (Kind == stored::values) {
                pairs[i][row] = as_bits(__float22half2_rn(latent_pair(texture, 2 * place)));
            } else if constexpr (Kind == stored::codes) {
                pairs[i][row] = __ldg(&codes[place]);
            } else {
                pairs[i][row] = lk_code_pair(codes, place, mine.grid.bits);
            }
        }
        offset += strides[i % 2];
        offset = min(offset, offset - row_length); /* wraps */
    }
#pragma unroll
    for (int i = 0; i < 2 * (STRIP_CELLS + 1); i++) {
        const uint32_t pair = pairs[i / 2][i % 2];
        reinterpret_cast<uint32_t *>(&nodes[i / 2][i % 2][lane % 4])[lane / 4] =
            Kind == stored::values ? pair : unpack_pair(pair);
    }
}

/* For the whole block, before a barrier. */
template <int Threads>
__device__ __forceinline__ void load_taps(tap_table &table, const float *taps) {
    constexpr int ROW_PAIRS = LK_TAP_ROW / 2;
    static_assert(LK_CELL_TEXELS * ROW_PAIRS % Threads == 0);
#pragma unroll
    for (int first = 0; first < LK_CELL_TEXELS * ROW_PAIRS; first += Threads) {
        const int i = first + static_cast<int>(threadIdx.x);
        table[i % ROW_PAIRS / 4][i / ROW_PAIRS][i % 4] =
            lk_pack_halves(taps[2 * i], taps[2 * i + 1]);
    }
}

/* The taps of this lane's two texels. */
struct lane_taps {
    half2 fine[2][LK_CORNERS][LANE_FINE];

    __device__ explicit lane_taps(const tap_table &table) {
#pragma unroll
        for (int i = 0; i < 2 * LK_CORNERS * LANE_FINE; i++) {
            fine[i % 2][i / 2 / LANE_FINE][i / 2 % LANE_FINE] =
                as_half2(table[i / 2][lane_index() / 4 + i % 2 * 8][lane_index() % 4]);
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

/* The tensor cores work on one cell while the warp activates the other. It overwrites `rows`. */
__device__ __forceinline__ void run_network(output_fragment (&outputs)[2],
                                            hidden_fragment (&rows)[2], const network &net) {
    hidden_fragment raw[2];
    pin(rows[1]);
#pragma unroll
    for (int cell = 0; cell < 2; cell++) {
        start_product<false>(raw[cell], rows[cell], net.hidden[0]);
    }
#pragma unroll
    for (int cell = 0; cell < 2; cell++) {
        finish_products<1>(raw[cell]);
        activate(rows[cell], raw[cell]);
        start_product<false>(raw[cell], rows[cell], net.hidden[1]);
    }
#pragma unroll
    for (int cell = 0; cell < 2; cell++) {
        finish_products<1>(raw[cell]);
        activate(rows[cell], raw[cell]);
        start_product<false>(outputs[cell], rows[cell], net.output);
    }
    finish_products(outputs[0], outputs[1]);
}

template <lk_dtype Out>
__device__ __forceinline__ void decode_run(staged_run<Out> &staged, const network &net,
                                           interpolator walk, const lane_taps &taps,
                                           const coarse_fractions &fractions, int channels) {
#pragma unroll
    for (int first = 0; first < RUN_CELLS; first += 2) {
        hidden_fragment rows[2];
        output_fragment outputs[2];
        walk.inputs_of(rows[0], first, taps, fractions);
        walk.inputs_of(rows[1], first + 1, taps, fractions);
        run_network(outputs, rows, net);
        stage_cells(staged, first, outputs, lane_ranges(net), channels);
    }
}

template <lk_dtype Out, bool Measure>
__global__ __launch_bounds__(GROUPS<Measure> *GROUP,
                             1) void decode_kernel(const __grid_constant__ decode_args args) {
    constexpr int THREADS = GROUPS<Measure> * GROUP;
    auto &shared = dynamic_shared<shared_memory<Out, Measure>>();
    const lk_texture &texture = args.texture;
    const int group = warp_index() / GROUP_WARPS, warp = warp_index() % GROUP_WARPS;
    warp_memory<Out, Measure> &own = *(shared.warps + warp_index());
    load_taps<THREADS>(shared.taps, texture.taps);
    load_network<THREADS>(shared.net, texture, Out);
    const lane_taps taps(shared.taps);
    const coarse_fractions fractions(warp);

    const int columns = lk_ceil_div(args.region.width, PATCH_WIDTH);
    const int patches = columns * lk_ceil_div(args.region.height, PATCH_HEIGHT);
    const int blocks = static_cast<int>(gridDim.x), channels = texture.channels;
    if constexpr (Measure) {
        shared.errors[threadIdx.x] = 0.0;
    }
    for (int patch = group * blocks + static_cast<int>(blockIdx.x); patch < patches;
         patch += GROUPS<Measure> * blocks) {
        const int x = patch % columns * PATCH_WIDTH;
        const int y = patch / columns * PATCH_HEIGHT + warp * LK_FINE_CELL;
        const int cell_x = x / LK_FINE_CELL, cell_y = y / LK_FINE_CELL;
        if (!texture.packed) {
            load_strip<stored::values>(own.nodes, texture, cell_x, cell_y);
        } else if (texture.chain.narrow > 0) {
            load_strip<stored::narrow_codes>(own.nodes, texture, cell_x, cell_y);
        } else {
            load_strip<stored::codes>(own.nodes, texture, cell_x, cell_y);
        }
        __syncwarp();

#pragma unroll 1
        for (int run = 0; run < PATCH_WIDTH && x + run < args.region.width; run += RUN_WIDTH) {
            const run_area area = {x + run, y, lk_min(RUN_WIDTH, args.region.width - x - run),
                                   args.region.height - y};
            const bool copied = Measure && args.source_has_words && area.is_whole();
            if (copied) {
                start_copy(own.runs[Measure], args.source, area, channels);
            } else if constexpr (Measure) {
                prefetch_source(args.source, area);
            }
            decode_run(own.runs[0], shared.net, {own.nodes, run / LK_FINE_CELL}, taps, fractions,
                       channels);
            __syncwarp();
            write_run(args.out, own.runs[0], area, channels);
            if constexpr (Measure) {
                const lane_share share(channels);
                shared.errors[threadIdx.x] +=
                    copied ? copy_error(own.runs[1], own.runs[0], share, channels)
                           : run_error(args, own.runs[0], area, share);
            }
            __syncwarp();
        }
    }
    if constexpr (Measure) {
        report_errors(args, shared.errors);
    }
}

template <lk_dtype Out, bool Measure> size_t shared_bytes(int threads) {
    return sizeof(shared_memory<Out, Measure>) +
           (threads / WARP - 1) * sizeof(warp_memory<Out, Measure>);
}

template <lk_dtype Out, bool Measure>
lk_status decode_as(const lk_texture_decode_args &args, lk_target target) {
    launch_shape shape{};
    LK_TRY((resident_shape<decode_kernel<Out, Measure>>(target.device, shared_bytes<Out, Measure>,
                                                        &shape)));
    shape.blocks = lk_min(shape.blocks, lk_ceil_div(args.region.width, PATCH_WIDTH) *
                                            lk_ceil_div(args.region.height, PATCH_HEIGHT));
    const bool words = args.mask_channel < 0 && has_words<Out>(args.source, args.texture.channels);
    return launch(decode_kernel<Out, Measure>, shape, target, decode_args{args, words});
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
