/* A block of the upscaler's network on the GPU: a skip's sum, a 3x3 layer, a 1x1 layer and
   pooling, in one kernel. Only its input and its results touch memory.

   A group of four warps takes 16 x 16 pixels at a time, whose inputs wait in shared memory with a
   border of one. A warp owns four rows, each a fragment; it loads six rows once for the three taps
   of a column. The 1x1 layer's outputs are stored in an order that leaves each lane consecutive
   channels.

   For sm_90a the weights are in shared memory too, and three groups share them, so that two read
   and write while one multiplies: the tensor cores bound it. Other cards have too little shared
   memory for that, and read the weights through L1. Only Hopper multiplies the tokens as FP8.

   Spills are allowed: one build for sm_90a needs six words more than its registers. */
#include "upscaler/mma.cuh"
#include "upscaler/resampling.h"

namespace {

using lk::from_codes;

constexpr int SIDE = 16, BORDERED = SIDE + 2, ROWS = SIDE / lk::GROUP_WARPS;
constexpr int HOPPER_GROUPS = 3, GROUPS = LK_HAS_WGMMA ? HOPPER_GROUPS : 1;
constexpr int THREADS = GROUPS * lk::GROUP;
constexpr int TURNS = 1, TILE_FREE = TURNS + GROUPS; /* each group's barriers */
constexpr int HEAD = LK_TOKEN_POSITIONS * (LK_GUIDES + LK_STATES);

template <int INPUTS> struct block {
    lk::dense<9 * INPUTS, LK_WIDE> wide;
    lk::dense<LK_WIDE, LK_WIDE> narrow;
};

/* A pixel is an odd number of vectors long, so that no two of eight share a bank. */
template <int INPUTS> using tile = uint4[BORDERED * BORDERED][INPUTS / 8 + 1];

/* Cards other than Hopper get the first tile alone. */
template <int INPUTS> struct workbench {
    tile<INPUTS> tiles[HOPPER_GROUPS];
    alignas(lk::BLOCK_BYTES) block<INPUTS> layers;
};

__device__ __forceinline__ uint32_t sum_of(uint32_t a, uint32_t b) {
    return lk::as_bits(lk::as_half2(a) + lk::as_half2(b));
}

__device__ __forceinline__ uint4 sum_of(uint4 a, uint4 b) {
    return {sum_of(a.x, b.x), sum_of(a.y, b.y), sum_of(a.z, b.z), sum_of(a.w, b.w)};
}

/* Eight channels of a pixel. */
template <lk_block_source SOURCE, int VECTORS>
__device__ __forceinline__ uint4 read_input(const lk_block_args &args, int x, int y, int vector) {
    const auto at = [=](const void *image, int width, int column, int row) {
        return __ldg(&static_cast<const uint4 *>(image)[(row * width + column) * VECTORS + vector]);
    };
    if constexpr (SOURCE == LK_FROM_TOKENS) {
        const uint2 codes =
            __ldg(&static_cast<const uint2 *>(args.image)[(y * args.width + x) * VECTORS + vector]);
        return {from_codes(codes.x), from_codes(codes.x >> 16), from_codes(codes.y),
                from_codes(codes.y >> 16)};
    } else {
        return sum_of(at(args.image, args.width, x, y),
                      at(args.coarser, args.width / 2, x / 2, y / 2));
    }
}

/* Copies the first block's layers, with two e4m3 codes in the place of each of the 3x3's weights.
   packing.py has rounded those, so nothing is lost. */
[[maybe_unused]] __device__ __forceinline__ void
copy_as_codes(block<LK_TOKEN_CHANNELS / 2> &to, const block<LK_TOKEN_CHANNELS> &from) {
    constexpr int OF_STEP = sizeof to.wide.blocks[0] / sizeof(uint4),
                  VECTORS = sizeof to.wide.blocks / sizeof(uint4);
    const auto codes = [](uint32_t first, uint32_t second) {
        return lk::to_codes(lk::as_half2(first)) | lk::to_codes(lk::as_half2(second)) << 16;
    };
    lk::start_copying(to.wide.bias, from.wide.bias);
    lk::start_copying(to.narrow, &from.narrow);
#pragma unroll
    for (int first = 0; first < VECTORS; first += HOPPER_GROUPS * lk::GROUP) {
        const int i = first + static_cast<int>(threadIdx.x), step = 2 * (i / OF_STEP) + i / 8 % 2;
        const auto *row =
            reinterpret_cast<const uint4 *>(from.wide.blocks[step][i % OF_STEP / 16]) + i % 8;
        const uint4 low = __ldg(row), high = __ldg(row + 8);
        reinterpret_cast<uint4 *>(to.wide.blocks)[i] = {
            codes(low.x, low.y), codes(low.z, low.w), codes(high.x, high.y), codes(high.z, high.w)};
    }
    static_assert(VECTORS % (HOPPER_GROUPS * lk::GROUP) == 0);
}

/* Asks L2 for the pixels that read_tile will want. */
template <lk_block_source SOURCE, int INPUTS>
__device__ __forceinline__ void prefetch_tile(const lk_block_args &args, int left, int top) {
    constexpr int BYTES = SOURCE == LK_FROM_TOKENS ? INPUTS : 2 * INPUTS, SECTORS = BYTES / 32;
    const int thread = static_cast<int>(threadIdx.x % lk::GROUP);
    const int x = lk_min(left + thread / SECTORS % SIDE, args.width - 1);
#pragma unroll
    for (int row = 0; row < SIDE; row += lk::GROUP / SECTORS / SIDE) {
        const int y = lk_min(top + row + thread / SECTORS / SIDE, args.height - 1);
        const int sector = (y * args.width + x) * SECTORS + thread % SECTORS;
        lk::prefetch_far(static_cast<const uint4 *>(args.image) + 2 * sector);
    }
}

/* A lane's eight of every 32 channels of a pixel, which are at sums[0], sums[2], ... */
template <int OUTPUTS>
__device__ __forceinline__ void write_channels(uint16_t *image, int pixel, const uint32_t *sums) {
    constexpr int VECTORS = OUTPUTS / 32; /* of the head, the guides alone */
    uint4 *to = reinterpret_cast<uint4 *>(image) + pixel * 4 * VECTORS + lk::lane_index() % 4;
#pragma unroll
    for (int i = 0; i < VECTORS; i++) {
        to[4 * i] = {sums[8 * i], sums[8 * i + 2], sums[8 * i + 4], sums[8 * i + 6]};
    }
}

/* The 2x2 means of two rows, the first of which is even. Of two lanes that share a mean, the left
   one writes the fragment's first half and the right one its second. */
template <int OUTPUTS>
__device__ __forceinline__ void write_means(const lk_block_args &args, int left, int y,
                                            const uint32_t *upper, const uint32_t *lower) {
    const int column = lk::lane_index() / 4, x = left + (column & ~1) + column % 2 * 8;
    uint32_t means[OUTPUTS / 4];
#pragma unroll
    for (int i = 0; i < OUTPUTS / 4; i += 2) {
        const uint32_t first = sum_of(upper[i], lower[i]),
                       second = sum_of(upper[i + 1], lower[i + 1]);
        const uint32_t beside = __shfl_xor_sync(lk::ALL_LANES, column % 2 ? first : second, 4);
        const half2 total = lk::as_half2(sum_of(column % 2 ? second : first, beside));
        means[i] = lk::as_bits(total * __float2half2_rn(0.25f));
    }
    if (x < args.width && y < args.height) {
        write_channels<OUTPUTS>(args.means, y / 2 * (args.width / 2) + x / 2, means);
    }
}

template <int OUTPUTS>
__device__ __forceinline__ void write_result(const lk_block_args &args, int x, int y,
                                             const uint32_t *sums) {
    const int quarter = lk::lane_index() % 4;
    write_channels<OUTPUTS>(args.result, y * args.width + x, sums);
    if constexpr (OUTPUTS == HEAD) {
        const int column = 2 * x + quarter % 2, row = 2 * y + quarter / 2;
        lk_texel state = lk_unpack_texel(sums[8] | uint64_t{sums[10]} << 32, 4);
#pragma unroll
        for (float &value : state.v) {
            value = lk_tanh(value);
        }
        if (column < args.render_width && row < args.render_height) {
            args.state[row * args.render_width + column] = lk_pack_texel(state);
        }
    }
}

/* First the 16 inner columns, and then the two outer ones. */
template <lk_block_source SOURCE, int INPUTS>
__device__ __forceinline__ void read_tile(const lk_block_args &args, int left, int top,
                                          tile<INPUTS> &to) {
    constexpr int VECTORS = INPUTS / 8, PIXELS = lk::GROUP / VECTORS;
    constexpr int INNER = BORDERED * SIDE / PIXELS, READS = INNER + (2 * BORDERED - 1) / PIXELS + 1;
    constexpr int BATCH = SOURCE == LK_FROM_SUM ? 11 : READS;
    const int vector = static_cast<int>(threadIdx.x % VECTORS);
    const int own = static_cast<int>(threadIdx.x % lk::GROUP / VECTORS);
    const auto place_of = [=](int read) {
        return read < INNER ? int2{1 + own % SIDE, read * PIXELS / SIDE + own / SIDE}
                            : int2{own % 2 * (SIDE + 1), (read - INNER) * PIXELS / 2 + own / 2};
    };
#pragma unroll
    for (int first = 0; first < READS; first += BATCH) {
        uint4 values[BATCH] = {}; /* all in flight before the first is stored */
#pragma unroll
        for (int i = 0; i < lk_min(BATCH, READS - first); i++) {
            const int2 place = place_of(first + i);
            const int x = left - 1 + place.x, y = top - 1 + place.y;
            const int column = lk_clamp_index(x, args.width), row = lk_clamp_index(y, args.height);
            const bool inside = column == x && row == y;
            if constexpr (SOURCE != LK_FROM_SAME) {
                const uint4 value = read_input<SOURCE, VECTORS>(args, column, row, vector);
                values[i] = inside ? value : uint4{};
            } else if (place.y < BORDERED) {
                const uint4 *image = static_cast<const uint4 *>(args.image);
                lk::start_copy(&to[place.y * BORDERED + place.x][vector],
                               &image[(row * args.width + column) * VECTORS + vector], inside);
            }
        }
#pragma unroll
        for (int i = 0; i < lk_min(BATCH, READS - first); i++) {
            const int2 place = place_of(first + i);
            if (SOURCE != LK_FROM_SAME && place.y < BORDERED) {
                to[place.y * BORDERED + place.x][vector] = values[i];
            }
        }
    }
    lk::finish_copies();
}

/* Starts the 3x3 layer, without its bias. Reads of shared memory queue behind the products, so each
   batch's rows are read before the batch before it starts. */
template <bool CODES, int INPUTS>
__device__ __forceinline__ void convolve(const block<INPUTS> &layers, const tile<INPUTS> &from,
                                         int first_row, uint32_t (&sums)[ROWS][LK_WIDE / 4]) {
    constexpr int STEPS = INPUTS / 16, BATCHES = 3 * STEPS, UNROLLED = LK_HAS_WGMMA ? BATCHES : 2;
    const int lane = lk::lane_index();
    uint32_t rows[4 * (ROWS + 2)], next[4 * (ROWS + 2)];
    const auto read_next = [&](int batch) {
#pragma unroll
        for (int i = 0; i < ROWS + 2; i++) {
            const int pixel = (first_row + i) * BORDERED + batch / STEPS + lane % 16;
            lk::load_fragment(&next[4 * i],
                              lk::shared_address(&from[pixel][2 * (batch % STEPS) + lane / 16]));
        }
    };
#pragma unroll
    for (int i = 0; i < ROWS * LK_WIDE / 4; i++) {
        sums[i % ROWS][i / ROWS] = 0;
    }
    read_next(0);
#pragma unroll UNROLLED
    for (int batch = 0; batch < BATCHES; batch++) {
        memcpy(rows, next, sizeof rows);
        lk::finish_products<1>();
        if (batch + 1 < BATCHES) {
            read_next(batch + 1);
        }
        if (batch == 0) {
            lk::begin_products(rows, sums[0], sums[1], sums[2], sums[3]);
        } else {
            lk::begin_products(rows);
        }
#pragma unroll
        for (int i = 0; i < 3 * ROWS; i++) {
            const int dy = i / ROWS, row = i % ROWS;
            const int step = (3 * dy + batch / STEPS) * STEPS + batch % STEPS;
            if constexpr (CODES) {
                layers.wide.add_products_of_codes(sums[row], &rows[4 * (row + dy)], step);
            } else {
                layers.wide.template multiply<true>(sums[row], &rows[4 * (row + dy)], step);
            }
        }
        lk::end_products();
    }
}

template <int INPUTS, int OUTPUTS>
__device__ __forceinline__ void finish_tile(const lk_block_args &args, const block<INPUTS> &layers,
                                            int left, int top,
                                            uint32_t (&wide)[ROWS][LK_WIDE / 4]) {
    uint32_t results[ROWS][OUTPUTS / 4];
    const lk::biases<LK_WIDE / 4> wide_bias(layers.wide);
    lk::finish_products(wide[0], wide[1], wide[2], wide[3]);
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        wide_bias.add_to<true>(wide[row]);
    }
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        layers.narrow.start(results[row], wide[row]);
    }
    const lk::biases<OUTPUTS / 4> narrow_bias(layers.narrow);
    lk::finish_products(results[0], results[1], results[2], results[3]);
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        narrow_bias.template add_to<OUTPUTS != HEAD>(results[row]);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int x = left + lk::lane_index() / 4 + 8 * half, y = top + row;
            if (x < args.width && y < args.height) {
                write_result<OUTPUTS>(args, x, y, &results[row][half]);
            }
        }
        if (OUTPUTS != HEAD && row % 2 == 1 && args.means) {
            write_means<OUTPUTS>(args, left, top + row - 1, results[row - 1], results[row]);
        }
    }
}

__host__ __device__ int tile_count(const lk_block_args &args) {
    return lk_ceil_div(args.width, SIDE) * lk_ceil_div(args.height, SIDE);
}

template <lk_block_source SOURCE, int INPUTS, int OUTPUTS>
__global__ __launch_bounds__(THREADS, LK_HAS_WGMMA ? 1 : 2) void block_kernel(
    const __grid_constant__ lk_block_args args) {
    /* Hopper multiplies tokens as they are, so they pass for an image of half as many channels. */
    constexpr bool CODES = LK_HAS_WGMMA && SOURCE == LK_FROM_TOKENS;
    constexpr lk_block_source READ = CODES ? LK_FROM_SAME : SOURCE;
    constexpr int HALVES = CODES ? INPUTS / 2 : INPUTS;
    workbench<HALVES> &shared = lk::dynamic_shared<workbench<HALVES>>();
    const block<HALVES> &layers =
        LK_HAS_WGMMA ? shared.layers : *static_cast<const block<HALVES> *>(args.layers);
    const int warp = lk::warp_index(), group = warp / lk::GROUP_WARPS;
    const int first_row = warp % lk::GROUP_WARPS * ROWS, blocks = static_cast<int>(gridDim.x);
    const int across = lk_ceil_div(args.width, SIDE), tiles = tile_count(args);
    if constexpr (CODES) {
        copy_as_codes(shared.layers, *static_cast<const block<INPUTS> *>(args.layers));
    } else if constexpr (LK_HAS_WGMMA) {
        lk::start_copying(shared.layers, args.layers);
    }
    int index = static_cast<int>(blockIdx.x) + group * blocks;
    for (bool first = true;; first = false, index += GROUPS * blocks) {
        const int left = index % across * SIDE, top = index / across * SIDE;
        if (index < tiles) {
            read_tile<READ, HALVES>(args, left, top, shared.tiles[group]);
        }
        if (first) {
            lk::finish_copies();
            lk::publish_stores();
            __syncthreads();
        }
        if (index >= tiles) {
            return;
        }
        const int next = index + GROUPS * blocks;
        if (next < tiles) {
            prefetch_tile<READ, HALVES>(args, next % across * SIDE, next / across * SIDE);
        }
        /* Groups take turns at the tensor cores. Left to share them, they would fall into step, and
           all wait for memory at once. */
        const bool follows = GROUPS > 1 && index >= blocks;
        lk::wait_at(TURNS + group, follows ? 2 * lk::GROUP : lk::GROUP);
        uint32_t wide[ROWS][LK_WIDE / 4];
        convolve<CODES>(layers, shared.tiles[group], first_row, wide);
        if (GROUPS > 1 && index + blocks < tiles) {
            lk::arrive_at(TURNS + (group + 1) % GROUPS, 2 * lk::GROUP);
        }
        lk::wait_at(TILE_FREE + group, lk::GROUP);
        finish_tile<HALVES, OUTPUTS>(args, layers, left, top + first_row, wide);
    }
}

template <lk_block_source SOURCE, int INPUTS, int OUTPUTS>
lk_status start(const lk_block_args &args, lk_target target) {
    const auto bytes = [](int threads) {
        using on_hopper = workbench<SOURCE == LK_FROM_TOKENS ? INPUTS / 2 : INPUTS>;
        return threads == lk::GROUP ? sizeof(tile<INPUTS>) : sizeof(on_hopper);
    };
    lk::launch_shape shape;
    LK_TRY(
        (lk::resident_shape<block_kernel<SOURCE, INPUTS, OUTPUTS>>(target.device, bytes, &shape)));
    shape.blocks = lk_min(shape.blocks, tile_count(args));
    return lk::launch(block_kernel<SOURCE, INPUTS, OUTPUTS>, shape, target, args);
}

} // namespace

/* The shapes that pipeline.c asks for. */
lk_status lk_upscaler_block_cuda(const lk_block_args *args, lk_target target) {
    switch (args->source) {
    case LK_FROM_TOKENS:
        return start<LK_FROM_TOKENS, 64, 32>(*args, target);
    case LK_FROM_SAME:
        return args->inputs == 32 ? start<LK_FROM_SAME, 32, 64>(*args, target)
                                  : start<LK_FROM_SAME, 64, 64>(*args, target);
    default:
        return args->state ? start<LK_FROM_SUM, 32, HEAD>(*args, target)
                           : start<LK_FROM_SUM, 64, 32>(*args, target);
    }
}
