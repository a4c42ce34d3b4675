/* The input stage on the GPU, in one kernel. It moves 64 bytes a pixel, but what bounds it is its
   thousand instructions a position, most of them for six bilinear reads.

   A warp owns 16 x 4 positions, which are 8 x 2 tokens. Lane 4g + t computes position t of the two
   tokens in column g. Those features are, as they stand, its share of a tensor-core fragment whose
   rows are tokens, so they never leave its registers. To suit that, the weights wait in shared
   memory with their rows in the order of the lanes' features, which leaves out the empty slots,
   and their columns ordered so that a lane ends with 16 consecutive channels.

   Products are in float16, which holds every FP8 value, and are summed in float32.

   Contraction is off, so that every build of the kernel gives the same features.
   Spills are allowed: the packed builds fill their 128 registers, and a word more costs little. */
#include <cuda_fp8.h>

#include "core/tensor_core.cuh"
#include "upscaler/math.h"

namespace {

constexpr int WARPS = 8, THREADS = WARPS * lk::WARP;
constexpr int WARP_WIDTH = 16, WARP_HEIGHT = 4, TILE_WIDTH = 32, TILE_HEIGHT = 16;
constexpr int PAIRS = LK_FEATURES / 2, STEPS = LK_FEATURES / 4; /* of a product's depth */
constexpr int LANE_CHANNELS = 16, BLOCKS = LK_TOKEN_CHANNELS / 8;

struct embedding {
    uint4 weights[STEPS][BLOCKS / 2][lk::WARP]; /* a lane's share of two blocks of 8 columns */
    float bias[LK_TOKEN_CHANNELS];
};

__device__ void load_embedding(embedding &to, const lk_embed_args &args) {
    uint32_t *words = reinterpret_cast<uint32_t *>(to.weights);
    for (unsigned i = threadIdx.x; i < sizeof to.weights / 4; i += THREADS) {
        const int lane = i / 4 % lk::WARP, column = lane / 4;
        const int block = i / (4 * lk::WARP) % (BLOCKS / 2) * 2 + i / 2 % 2;
        const int feature = i / (2 * BLOCKS * lk::WARP) * 4 + i % 2 * 2;
        const int channel = column / 2 * LANE_CHANNELS + 2 * block + column % 2;
        const uint8_t *weight =
            &args.weights[(lane % 4 * LK_SLOTS + lk_slot_of(feature)) * LK_TOKEN_CHANNELS +
                          channel];
        words[i] = lk_pack_halves(lk_e4m3_to_float(weight[0]),
                                  lk_e4m3_to_float(weight[LK_TOKEN_CHANNELS]));
    }
    if (threadIdx.x < LK_TOKEN_CHANNELS) {
        to.bias[threadIdx.x] = lk_half_to_float(args.bias[threadIdx.x]);
    }
    __syncthreads();
}

/* lk_dither_to_e4m3 for two features, with the results' values as float16. Those that are not
   finite give 0. Only from float32 planes can one be finite and yet too large for float16. */
template <bool PACKED>
__device__ __forceinline__ uint32_t dither(float low, float high, uint32_t offsets) {
    const auto capped = [](float value) {
        return PACKED ? value : lk_clamp(lk_finite_or_zero(value), -1024.0f, 1024.0f);
    };
    const half2 both = __floats2half2_rn(capped(low), capped(high)), two = __float2half2_rn(2.0f);
    const uint32_t pair =
        lk::as_bits(both) & __hlt2_mask(__habs2(both), __float2half2_rn(INFINITY));
    const half2 cut =
        __hmin2(lk::as_half2((pair + offsets) & 0x7f807f80u), __float2half2_rn(LK_E4M3_MAX));
    /* From 2 to 4, float16 has the spacing of e4m3's subnormals. */
    return lk::as_bits(__hsub2_rn(__hadd2_rn(cut, two), two)) | (pair & 0x80008000u);
}

__device__ __forceinline__ uint32_t to_codes(half2 pair) {
    return __nv_cvt_halfraw2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
}

/* Outputs are aligned to whole vectors only in the packed build. */
template <bool PACKED, typename Unit, typename Vector>
__device__ __forceinline__ void store(Unit *address, const Vector &value) {
    if constexpr (PACKED) {
        *reinterpret_cast<Vector *>(address) = value;
    } else {
        memcpy(address, &value, sizeof value);
    }
}

template <bool PACKED, bool LDR>
__device__ __forceinline__ void find_features(const lk_embed_args &args, const lk_moment &now,
                                              const lk_position &at, uint32_t offsets,
                                              uint32_t (&pairs)[PAIRS]) {
    float gathered[LK_GATHERED], features[LK_FEATURES];
    lk_gather(&args.inputs, &now, &at, PACKED, gathered);
    lk_finish(gathered, &now, args.inputs.change_gain, LDR, features);
#pragma unroll
    for (int i = 0; i < PAIRS; i++) {
        pairs[i] = dither<PACKED>(features[2 * i], features[2 * i + 1], offsets);
    }
}

template <bool PACKED>
__device__ __forceinline__ void write_candidates(const lk_embed_args &args, int x, int y,
                                                 const lk_position &at) {
    const int width = args.inputs.axes[0].size, height = args.inputs.axes[1].size;
    if (x < width && y < height) {
#pragma unroll
        for (int k = 0; k < 3; k++) {
            store<PACKED>(&args.candidates[2 * ((k * height + y) * width + x)],
                          lk_pack_halves(at.candidates[k][0], at.candidates[k][1]));
        }
    }
}

template <bool PACKED>
__device__ __forceinline__ void write_features(const lk_embed_args &args, int x, int y,
                                               const uint32_t (&pairs)[PAIRS]) {
    uint8_t *slots = &args.features[(int64_t{y} * args.inputs.axes[0].padded_size + x) * LK_SLOTS];
    uint32_t words[LK_SLOTS / 4] = {};
#pragma unroll
    for (int i = 0; i < PAIRS; i++) {
        const int slot = lk_slot_of(2 * i);
        words[slot / 4] |= to_codes(lk::as_half2(pairs[i])) << slot % 4 * 8;
    }
    store<PACKED>(slots, uint4{words[0], words[1], words[2], words[3]});
    store<PACKED>(slots + 16, uint4{words[4], words[5], words[6], words[7]});
}

/* Adds to two blocks of columns the products of the features of the lanes that take part. */
__device__ __forceinline__ void add_products(float (&sums)[2][4], const embedding &shared, int two,
                                             const uint32_t (&pairs)[2][PAIRS], bool take_part) {
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
        uint32_t rows[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            rows[i] = take_part ? pairs[i % 2][2 * step + i / 2] : 0;
        }
        const uint4 weights = shared.weights[step][two][lk::lane_index()];
        const uint32_t columns[4] = {weights.x, weights.y, weights.z, weights.w};
        lk::mma(sums[0], rows, &columns[0]);
        lk::mma(sums[1], rows, &columns[2]);
    }
}

/* Four of this lane's channels, for each of its two tokens. */
template <bool EXACT>
__device__ __forceinline__ void find_four_codes(const embedding &shared, int two,
                                                const uint32_t (&pairs)[2][PAIRS],
                                                uint32_t (&codes)[2][4]) {
    const int position = lk::lane_index() % 4;
    float sums[2][4];
#pragma unroll
    for (int i = 0; i < 8; i++) {
        sums[i / 4][i % 4] = shared.bias[position * LANE_CHANNELS + 4 * two + i / 4 * 2 + i % 2];
    }
    if constexpr (EXACT) {
#pragma unroll 1
        for (int group = 0; group < LK_TOKEN_POSITIONS; group++) {
            /* Summed from zero, as tensor cores cut off what is small beside their largest term. */
            float products[2][4] = {};
            add_products(products, shared, two, pairs, group == position);
#pragma unroll
            for (int i = 0; i < 8; i++) {
                float &sum = sums[i / 4][i % 4];
                sum = lk_half_to_float(lk_float_to_half(sum + products[i / 4][i % 4]));
            }
        }
    } else {
        add_products(sums, shared, two, pairs, true);
    }
    const half2 limit = __float2half2_rn(LK_TOKEN_LIMIT);
#pragma unroll
    for (int token = 0; token < 2; token++) {
        codes[token][two] = 0;
#pragma unroll
        for (int block = 0; block < 2; block++) {
            const half2 sum = __floats2half2_rn(sums[block][2 * token], sums[block][2 * token + 1]);
            codes[token][two] |= to_codes(__hmin2_nan(__hmax2_nan(sum, __hneg2(limit)), limit))
                                 << 16 * block;
        }
    }
}

template <bool EXACT>
__device__ __forceinline__ void
find_codes(const embedding &shared, const uint32_t (&pairs)[2][PAIRS], uint32_t (&codes)[2][4]) {
#pragma unroll
    for (int two = 0; two < BLOCKS / 2; two++) {
        find_four_codes<EXACT>(shared, two, pairs, codes);
    }
}

__host__ __device__ int tiles_across(const lk_embed_args &args) {
    return args.inputs.axes[0].padded_size / TILE_WIDTH;
}

__host__ __device__ int tile_count(const lk_embed_args &args) {
    return tiles_across(args) * (args.inputs.axes[1].padded_size / TILE_HEIGHT);
}

/* On an H100, three blocks a multiprocessor are no faster than two, and four are slower. */
template <bool PACKED, bool LDR>
__global__
__launch_bounds__(THREADS,
                  PACKED ? 2 : 1) void embed_kernel(const __grid_constant__ lk_embed_args args) {
    embedding &shared = lk::dynamic_shared<embedding>();
    load_embedding(shared, args);
    const lk_moment now = lk_read_moment(&args.inputs.scalars);
    const int lane = lk::lane_index(), warp = static_cast<int>(threadIdx.x / lk::WARP);
    const int left = warp % 2 * WARP_WIDTH + lane / 4 * 2 + lane % 2;
    const int top = warp / 2 * WARP_HEIGHT + lane / 2 % 2;
    const int across = tiles_across(args), tiles = tile_count(args);
    for (int tile = static_cast<int>(blockIdx.x); tile < tiles;
         tile += static_cast<int>(gridDim.x)) {
        const int x = tile % across * TILE_WIDTH + left, y = tile / across * TILE_HEIGHT + top;
        const lk_position at[2] = {lk_locate(&args.inputs, x, y, PACKED),
                                   lk_locate(&args.inputs, x, y + 2, PACKED)};
        uint32_t pairs[2][PAIRS], codes[2][4];
#pragma unroll
        for (int token = 0; token < 2; token++) {
            const uint32_t offset =
                lk_dither_offset(lk_noise_of(args.noise, &now, x, y + 2 * token));
            find_features<PACKED, LDR>(args, now, at[token], offset * 0x10001u, pairs[token]);
        }
#pragma unroll
        for (int token = 0; token < 2; token++) {
            write_candidates<PACKED>(args, x, y + 2 * token, at[token]);
            if (args.features) {
                write_features<PACKED>(args, x, y + 2 * token, pairs[token]);
            }
        }
        if (args.exact) {
            find_codes<true>(shared, pairs, codes);
        } else {
            find_codes<false>(shared, pairs, codes);
        }
#pragma unroll
        for (int token = 0; token < 2; token++) {
            const int64_t offset =
                lk_token_offset(&args, x / 2, y / 2 + token, lane % 4 * LANE_CHANNELS);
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
