/* The upscaler's last stage on the GPU. A warp owns 32 output pixels of a row. Each lane gathers
   its pixel and writes the perceptron's inputs to shared memory; the warp multiplies them as two
   fragments, and hands each lane its outputs the same way. It issues about 1,000 instructions a
   pixel, beside which its 30 bytes count for little.

   Spills are allowed: for sm_80, the LDR build needs two words more than its registers. */
#include "upscaler/blend.h"
#include "upscaler/mma.cuh"

namespace {

constexpr int ROWS = 4, THREADS = ROWS * lk::WARP, FRAGMENTS = 2;
constexpr int VECTORS = LK_FILTER_INPUTS / 8 + 1;

struct perceptron {
    lk::dense<LK_FILTER_INPUTS, LK_FILTER_FIRST> first;
    lk::dense<LK_FILTER_FIRST, LK_FILTER_SECOND> second;
    lk::dense<LK_FILTER_SECOND, LK_FILTER_PADDED> last;
};

/* Replaces each pixel's inputs with its outputs. */
__device__ __forceinline__ void run(const perceptron &layers, uint4 (*pixels)[VECTORS]) {
    uint32_t inputs[FRAGMENTS][LK_FILTER_INPUTS / 4], first[FRAGMENTS][LK_FILTER_FIRST / 4];
    uint32_t second[FRAGMENTS][LK_FILTER_SECOND / 4], outputs[FRAGMENTS][LK_FILTER_OUTPUTS / 4];
    __syncwarp();
#pragma unroll
    for (int f = 0; f < FRAGMENTS; f++) {
#pragma unroll
        for (int step = 0; step < LK_FILTER_INPUTS / 16; step++) {
            lk::load_pixels(&inputs[f][4 * step], &pixels[16 * f], step);
        }
    }
    layers.first.apply(first, inputs);
    lk::rectify(first);
    layers.second.apply(second, first);
    lk::rectify(second);
    layers.last.apply(outputs, second);
    __syncwarp();
    const int lane = lk::lane_index();
#pragma unroll
    for (int f = 0; f < FRAGMENTS; f++) {
#pragma unroll
        for (int i = 0; i < LK_FILTER_OUTPUTS / 4; i++) {
            uint4 &vector = pixels[16 * f + 8 * (i % 2) + lane / 4][i / 2];
            reinterpret_cast<uint32_t *>(&vector)[lane % 4] = outputs[f][i];
        }
    }
    __syncwarp();
}

/* On an H100, three blocks a multiprocessor take a fifth less time than two, and five no less. */
template <bool LDR>
__global__ __launch_bounds__(THREADS,
                             3) void blend_kernel(const __grid_constant__ lk_upscale_args args) {
    __shared__ uint4 exchange[ROWS][lk::WARP][VECTORS];
    const int lane = lk::lane_index(), warp = static_cast<int>(threadIdx.x / lk::WARP);
    const int x = static_cast<int>(blockIdx.x) * lk::WARP + lane;
    const int y = static_cast<int>(blockIdx.y) * ROWS + warp;
    if (y >= args.output_size[1]) {
        return;
    }
    uint4 *own = exchange[warp][lane];
    float around[LK_AROUND], inputs[LK_FILTER_INPUTS], z[LK_FILTER_OUTPUTS], blended[LK_BLENDED];
    lk_gather_around(&args, lk_min(x, args.output_size[0] - 1), y, around);
    lk_filter_inputs(&args, around, LDR, inputs);
#pragma unroll
    for (int i = 0; i < LK_FILTER_INPUTS / 8; i++) {
        const float *v = &inputs[8 * i];
        own[i] = {lk_pack_halves(v[0], v[1]), lk_pack_halves(v[2], v[3]),
                  lk_pack_halves(v[4], v[5]), lk_pack_halves(v[6], v[7])};
    }
    run(*static_cast<const perceptron *>(args.layers), exchange[warp]);
#pragma unroll
    for (int i = 0; i < LK_FILTER_OUTPUTS / 8; i++) {
        const uint4 halves = own[i];
        lk_unpack_to(&z[8 * i], halves.x | uint64_t{halves.y} << 32);
        lk_unpack_to(&z[8 * i + 4], halves.z | uint64_t{halves.w} << 32);
    }
    lk_blend(around, z, lk_inverse(args.buffers.clock->exposure), LDR, blended);
    if (x < args.output_size[0]) {
        lk_store_pixel(&args, x, y, blended);
    }
}

} // namespace

lk_status lk_upscaler_blend_cuda(const lk_upscale_args *args, lk_target target) {
    const lk::launch_shape shape = {lk_ceil_div(args->output_size[0], lk::WARP), THREADS, 0,
                                    lk_ceil_div(args->output_size[1], ROWS)};
    return lk::launch(args->ldr ? blend_kernel<true> : blend_kernel<false>, shape, target, *args);
}
