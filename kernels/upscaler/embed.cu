/* The input stage on the GPU, in one kernel. It moves 64 bytes a pixel, but what bounds it is its
   800 instructions a position, about half of them for six bilinear reads.

   A warp owns 16 x 4 positions, which are 8 x 2 tokens. Lane 4g + t computes position t of the two
   tokens in column g. Those features are, as they stand, its share of a tensor-core fragment whose
   rows are tokens, so they never leave its registers. To suit that, the weights wait in shared
   memory with their rows in the order of the lanes' features, which leaves out the empty slots,
   and their columns ordered so that a lane ends with 16 consecutive channels.

   Products are in float16, which holds every FP8 value, and are summed in float32.

   Contraction is off, so that every build of the kernel gives the same features.
   Spills are allowed: the builds fill their 128 registers, and a few words more cost little. */
#include "upscaler/features.cuh"
#include "upscaler/mma.cuh"

namespace {

using namespace lk::features;
using lk::to_codes;

constexpr int WARPS = 8, THREADS = WARPS * lk::WARP;
constexpr int WARP_WIDTH = 16, WARP_HEIGHT = 4, TILE_WIDTH = 32, TILE_HEIGHT = 16;
constexpr int STEPS = LK_FEATURES / 4; /* of a product's depth */
constexpr int LANE_CHANNELS = 16, BLOCKS = LK_TOKEN_CHANNELS / 8;

struct alignas(16) prefetched_plane {
    const char *data;
    float scale[2]; /* its texels to a pixel */
    int row_bytes, texel_bytes, half_tile_bytes;
};

struct embedding {
    lk::dense<16 * STEPS, LK_TOKEN_CHANNELS> layer; /* but for its bias */
    float4 bias[BLOCKS][LK_TOKEN_POSITIONS];        /* as a lane's sums start */
    prefetched_plane planes[WARPS];
};

/* The history has two warps, as it often has twice the rows. */
__device__ prefetched_plane plane_of(const lk_frame_inputs &inputs, int warp) {
    const lk_image *others[] = {&inputs.color, &inputs.depth, &inputs.motion, &inputs.state,
                                &inputs.previous_motion};
    const bool history = warp >= 5;
    const lk_image *image = &inputs.history;
#pragma unroll
    for (int i = 0; i < 5; i++) {
        image = warp == i ? others[i] : image;
    }
    const int bytes = lk_sample_bytes(image->dtype);
    prefetched_plane plane = {static_cast<const char *>(image->data),
                              {history ? inputs.axes[0].history_per_pixel : 1.0f,
                               history ? inputs.axes[1].history_per_pixel : 1.0f},
                              static_cast<int>(image->row_stride) * bytes,
                              static_cast<int>(image->texel_stride) * bytes};
    plane.half_tile_bytes = static_cast<int>(plane.scale[0] * TILE_WIDTH / 2) * plane.texel_bytes;
    plane.data += warp == 6 && plane.scale[1] >= 2 ? plane.row_bytes : 0;
    return plane;
}

__device__ void load_embedding(embedding &to, const lk_embed_args &args) {
    static_assert(WARPS == BLOCKS);
    const int lane = lk::lane_index(), block = lk::warp_index(), column = lane / 4;
    const int channel = column / 2 * LANE_CHANNELS + 2 * block + column % 2;
#pragma unroll
    for (int pair = 0; pair < PAIRS; pair++) {
        const int row = lane % 4 * LK_SLOTS + lk_slot_of(2 * pair);
        const uint8_t *weight = &args.weights[row * LK_TOKEN_CHANNELS + channel];
        to.layer.blocks[pair / 2][block][pair % 2][lane] =
            lk::from_codes(__ldg(weight) | __ldg(weight + LK_TOKEN_CHANNELS) << 8);
    }
    if (lane < LK_TOKEN_POSITIONS) {
        const uint16_t *pair = &args.bias[lane * LANE_CHANNELS + 2 * block];
        const float first = lk_half_to_float(pair[0]), second = lk_half_to_float(pair[1]);
        to.bias[block][lane] = {first, second, first, second};
    }
    if (lane == 0) {
        to.planes[block] = plane_of(args.inputs, block);
    }
    lk::publish_stores();
    __syncthreads();
}

/* Asks L2 for what a tile inside the frame would read if nothing moved. Each warp takes a plane. */
__device__ __forceinline__ void prefetch(const prefetched_plane &plane, int left, int top) {
    const int column = left + lk::lane_index() % 2 * 8, row = top + lk::lane_index() / 2;
    const int x = static_cast<int>(static_cast<float>(column) * plane.scale[0]);
    const int y = static_cast<int>(static_cast<float>(row) * plane.scale[1]);
    const char *first = plane.data + int64_t{y} * plane.row_bytes + x * plane.texel_bytes;
    lk::prefetch_far(first);
    lk::prefetch_far(first + plane.half_tile_bytes);
}

using sums = float[4 * BLOCKS];

/* Adds the products of the features of the lanes that take part. */
__device__ __forceinline__ void add_products(sums &to, const embedding &shared,
                                             const uint32_t (&pairs)[2][PAIRS], bool take_part) {
    uint32_t rows[2 * PAIRS];
#pragma unroll
    for (int i = 0; i < 2 * PAIRS; i++) {
        rows[i] = take_part ? pairs[i % 2][i / 2] : 0;
    }
    lk::begin_products(rows, to);
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
        shared.layer.multiply<true>(to, &rows[4 * step], step);
    }
    lk::end_products();
    lk::finish_products(to);
}

/* This lane's channels, for each of its two tokens. */
template <bool EXACT>
__device__ __forceinline__ void
find_codes(const embedding &shared, const uint32_t (&pairs)[2][PAIRS], uint32_t (&codes)[2][4]) {
    const int position = lk::lane_index() % 4;
    sums totals;
#pragma unroll
    for (int block = 0; block < BLOCKS; block++) {
        const float4 bias = shared.bias[block][position];
        memcpy(&totals[4 * block], &bias, sizeof bias);
    }
    if constexpr (EXACT) {
#pragma unroll 1
        for (int group = 0; group < LK_TOKEN_POSITIONS; group++) {
            /* Summed from zero, as tensor cores cut off what is small beside their largest term. */
            sums products = {};
            add_products(products, shared, pairs, group == position);
#pragma unroll
            for (int i = 0; i < 4 * BLOCKS; i++) {
                totals[i] = lk_half_to_float(lk_float_to_half(totals[i] + products[i]));
            }
        }
    } else {
        add_products(totals, shared, pairs, true);
    }
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const float *four = &totals[i / 2 * 8 + i % 2 * 2];
        codes[i % 2][i / 2] =
            to_codes(lk::limited(__floats2half2_rn(four[0], four[1]), LK_TOKEN_LIMIT)) |
            to_codes(lk::limited(__floats2half2_rn(four[4], four[5]), LK_TOKEN_LIMIT)) << 16;
    }
}

__host__ __device__ int tiles_across(const lk_embed_args &args) {
    return args.inputs.axes[0].padded_size / TILE_WIDTH;
}

__host__ __device__ int tile_count(const lk_embed_args &args) {
    return tiles_across(args) * (args.inputs.axes[1].padded_size / TILE_HEIGHT);
}

/* On an H100, three blocks a multiprocessor are no faster than two. */
template <bool PACKED, bool LDR>
__global__ __launch_bounds__(THREADS,
                             2) void embed_kernel(const __grid_constant__ lk_embed_args args) {
    embedding &shared = lk::dynamic_shared<embedding>();
    load_embedding(shared, args);
    frame settings = {lk_read_moment(&args.inputs.scalars)};
    settings.margins[0] = lk::interior::margin(args.inputs, settings.now, 0);
    settings.margins[1] = lk::interior::margin(args.inputs, settings.now, 1);
    settings.raw_exposure = args.inputs.raw_exposure ? *args.inputs.raw_exposure : 1.0f;
    const int lane = lk::lane_index(), warp = lk::warp_index();
    const int left = warp % 2 * WARP_WIDTH + lane / 4 * 2 + lane % 2;
    const int top = warp / 2 * WARP_HEIGHT + lane / 2 % 2;
    const int across = tiles_across(args), down = args.inputs.axes[1].padded_size / TILE_HEIGHT;
    const int blocks = static_cast<int>(gridDim.x), block = static_cast<int>(blockIdx.x);
    const int2 stride = {blocks % across, blocks / across};
    /* In vectors of 16 channels, so that they fit an int. */
    const int origin = static_cast<int>(
        lk_token_offset(&args, left / 2, top / 2, lane % 4 * LANE_CHANNELS) / LANE_CHANNELS);
    const int2 steps = {args.planar ? 2 : 4,
                        (args.planar ? 1 : 2) * args.inputs.axes[0].padded_size};
    for (int2 tile = {block % across, block / across}; tile.y < down;) {
        const int x = tile.x * TILE_WIDTH + left, y = tile.y * TILE_HEIGHT + top;
        const int vector =
            origin + tile.x * (TILE_WIDTH / 2) * steps.x + tile.y * (TILE_HEIGHT / 2) * steps.y;
        const bool wraps = tile.x + stride.x >= across;
        tile = {tile.x + stride.x - (wraps ? across : 0), tile.y + stride.y + wraps};
        if (PACKED && warp < 7 && (tile.x + 1) * TILE_WIDTH <= args.inputs.axes[0].size &&
            (tile.y + 1) * TILE_HEIGHT <= args.inputs.axes[1].size) {
            prefetch(shared.planes[warp], tile.x * TILE_WIDTH, tile.y * TILE_HEIGHT);
        }
        uint32_t pairs[2][PAIRS], codes[2][4];
        if (!PACKED || !try_interior<LDR>(args, settings, x, y, pairs)) {
            find_anywhere<PACKED, LDR>(args, settings, x, y, pairs);
        }
        if (args.features) {
            write_features<PACKED>(args, x, y, pairs[0]);
            write_features<PACKED>(args, x, y + 2, pairs[1]);
        }
        if (args.exact) {
            find_codes<true>(shared, pairs, codes);
        } else {
            find_codes<false>(shared, pairs, codes);
        }
#pragma unroll
        for (int token = 0; token < 2; token++) {
            const int64_t offset = int64_t{vector + token * steps.y} * LANE_CHANNELS;
            const uint32_t *words = codes[token];
            store<PACKED>(&args.tokens[offset], uint4{words[0], words[1], words[2], words[3]});
        }
    }
}

template <bool PACKED, bool LDR> lk_status start(const lk_embed_args &args, lk_target target) {
    lk::launch_shape shape;
    LK_TRY((lk::resident_shape<embed_kernel<PACKED, LDR>>(
        target.device, [](int) { return sizeof(embedding); }, &shape)));
    shape.blocks = lk_min(shape.blocks, tile_count(args));
    return lk::launch(embed_kernel<PACKED, LDR>, shape, target, args);
}

} // namespace

lk_status lk_embed_cuda(const lk_embed_args *args, lk_target target) {
    if (args->inputs.packed && lk_is_aligned(args->tokens, 16) &&
        lk_is_aligned(args->features, 16) && lk_is_aligned(args->candidates, 4)) {
        return args->inputs.ldr ? start<true, true>(*args, target)
                                : start<true, false>(*args, target);
    }
    return args->inputs.ldr ? start<false, true>(*args, target)
                            : start<false, false>(*args, target);
}
