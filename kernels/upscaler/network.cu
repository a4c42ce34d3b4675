/* A block of the upscaler's network on the GPU: pooling or a skip's sum, a 3x3 layer and a 1x1
   layer, in one kernel. Only its input and its result touch memory.

   A thread block owns 16 x 16 pixels, whose inputs wait in shared memory with a border of one. A
   warp owns four rows, each a fragment; it loads six rows once for the three taps of a column.
   The 1x1 layer's outputs are stored in an order that leaves each lane consecutive channels. L1's
   bandwidth and the tensor cores bound it about equally. */
#include <cuda_fp8.h>

#include "upscaler/mma.cuh"
#include "upscaler/resampling.h"

namespace {

constexpr int SIDE = 16, BORDERED = SIDE + 2, ROWS = 4, THREADS = SIDE / ROWS * lk::WARP;
constexpr int HEAD = LK_TOKEN_POSITIONS * (LK_GUIDES + LK_STATES);

template <int INPUTS> struct block {
    lk::dense<9 * INPUTS, LK_WIDE> wide;
    lk::dense<LK_WIDE, LK_WIDE> narrow;
};

__device__ __forceinline__ uint4 scaled_sum(uint4 a, uint4 b, float scale) {
    const auto each = [=](uint32_t first, uint32_t second) {
        return lk::as_bits((lk::as_half2(first) + lk::as_half2(second)) * __float2half2_rn(scale));
    };
    return {each(a.x, b.x), each(a.y, b.y), each(a.z, b.z), each(a.w, b.w)};
}

__device__ __forceinline__ uint32_t from_codes(uint32_t two) {
    return lk::as_bits(__nv_cvt_fp8x2_to_halfraw2(static_cast<uint16_t>(two), __NV_E4M3));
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
    } else if constexpr (SOURCE == LK_FROM_FINER) {
        const auto pair = [&](int row) {
            return scaled_sum(at(args.image, 2 * args.width, 2 * x, row),
                              at(args.image, 2 * args.width, 2 * x + 1, row), 1.0f);
        };
        return scaled_sum(pair(2 * y), pair(2 * y + 1), 0.25f);
    } else if constexpr (SOURCE == LK_FROM_SUM) {
        return scaled_sum(at(args.image, args.width, x, y),
                          at(args.coarser, args.width / 2, x / 2, y / 2), 1.0f);
    } else {
        return at(args.image, args.width, x, y);
    }
}

/* A lane's quarter of a pixel's channels, which are at sums[0], sums[2], ... */
template <int OUTPUTS>
__device__ __forceinline__ void write_result(const lk_block_args &args, int x, int y,
                                             const uint32_t *sums) {
    constexpr int VECTORS = OUTPUTS / 32; /* of the head, the guides alone */
    const int quarter = lk::lane_index() % 4;
    uint4 *to =
        reinterpret_cast<uint4 *>(args.result) + ((y * args.width + x) * 4 + quarter) * VECTORS;
#pragma unroll
    for (int i = 0; i < VECTORS; i++) {
        to[i] = {sums[8 * i], sums[8 * i + 2], sums[8 * i + 4], sums[8 * i + 6]};
    }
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

template <lk_block_source SOURCE, int INPUTS, int OUTPUTS>
__global__ __launch_bounds__(THREADS,
                             3) void block_kernel(const __grid_constant__ lk_block_args args) {
    constexpr int VECTORS = INPUTS / 8, STEPS = INPUTS / 16;
    __shared__ uint4 tile[BORDERED * BORDERED][VECTORS + 1];
    const int left = static_cast<int>(blockIdx.x) * SIDE, top = static_cast<int>(blockIdx.y) * SIDE;
    const int vector = static_cast<int>(threadIdx.x % VECTORS);
    constexpr int STRIDE = THREADS / VECTORS, BATCH = SOURCE == LK_FROM_FINER ? 4 : 11;
    for (int first = static_cast<int>(threadIdx.x / VECTORS); first < BORDERED * BORDERED;
         first += BATCH * STRIDE) {
        uint4 values[BATCH]; /* all in flight before the first is stored */
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const int pixel = first + i * STRIDE;
            const int x = left - 1 + pixel % BORDERED, y = top - 1 + pixel / BORDERED;
            const int column = lk_clamp_index(x, args.width), row = lk_clamp_index(y, args.height);
            const uint4 value = read_input<SOURCE, VECTORS>(args, column, row, vector);
            values[i] = column == x && row == y ? value : uint4{};
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            if (first + i * STRIDE < BORDERED * BORDERED) {
                tile[first + i * STRIDE][vector] = values[i];
            }
        }
    }
    __syncthreads();

    const block<INPUTS> &layers = *static_cast<const block<INPUTS> *>(args.layers);
    const int first_row = static_cast<int>(threadIdx.x / lk::WARP) * ROWS;
    uint32_t wide[ROWS][LK_WIDE / 4], results[ROWS][OUTPUTS / 4];
    layers.wide.start(wide);
#pragma unroll 1
    for (int dx = 0; dx < 3; dx++) {
#pragma unroll 2
        for (int step = 0; step < STEPS; step++) {
            uint32_t rows[ROWS + 2][4];
#pragma unroll
            for (int i = 0; i < ROWS + 2; i++) {
                lk::load_pixels(rows[i], &tile[(first_row + i) * BORDERED + dx], step);
            }
#pragma unroll
            for (int dy = 0; dy < 3; dy++) {
                layers.wide.add(wide, &rows[dy], 0, (3 * dy + dx) * STEPS + step);
            }
        }
    }
    lk::rectify(wide);
    layers.narrow.apply(results, wide);
    if constexpr (OUTPUTS != HEAD) {
        lk::rectify(results);
    }
#pragma unroll
    for (int i = 0; i < 2 * ROWS; i++) {
        const int x = left + lk::lane_index() / 4 + i % 2 * 8, y = top + first_row + i / 2;
        if (x < args.width && y < args.height) {
            write_result<OUTPUTS>(args, x, y, &results[i / 2][i % 2]);
        }
    }
}

/* The shapes that pipeline.c asks for. */
auto *kernel_for(const lk_block_args &args) {
    switch (args.source) {
    case LK_FROM_TOKENS:
        return block_kernel<LK_FROM_TOKENS, 64, 32>;
    case LK_FROM_FINER:
        return args.inputs == 32 ? block_kernel<LK_FROM_FINER, 32, 64>
                                 : block_kernel<LK_FROM_FINER, 64, 64>;
    case LK_FROM_SAME:
        return block_kernel<LK_FROM_SAME, 64, 64>;
    default:
        return args.state ? block_kernel<LK_FROM_SUM, 32, HEAD> : block_kernel<LK_FROM_SUM, 64, 32>;
    }
}

} // namespace

lk_status lk_upscaler_block_cuda(const lk_block_args *args, lk_target target) {
    return lk::launch(kernel_for(*args),
                      {lk_ceil_div(args->width, SIDE), THREADS, 0, lk_ceil_div(args->height, SIDE)},
                      target, *args);
}
