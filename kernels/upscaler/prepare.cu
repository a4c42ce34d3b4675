/* The upscaler's first stage on the GPU: a thread for each pixel. Memory bounds it.
   Embed reads a packed frame where it lies, which leaves only the clock and the last motion. */
#include "core/launch.cuh"
#include "upscaler/resampling.h"

namespace {

constexpr int ROWS = 8, THREADS = ROWS * lk::WARP;

__global__
__launch_bounds__(THREADS) void prepare_kernel(const __grid_constant__ lk_upscale_args args) {
    const int x = static_cast<int>(blockIdx.x) * lk::WARP + lk::lane_index();
    const int y = static_cast<int>(blockIdx.y * ROWS + threadIdx.x / lk::WARP);
    if (x < args.size[0] && y < args.size[1]) {
        lk_prepare_pixel(&args, x, y);
    }
}

__global__
__launch_bounds__(THREADS) void tick_kernel(const __grid_constant__ lk_upscale_args args) {
    const int vector = lk::thread_number(), pixels = args.size[0] * args.size[1];
    const uint32_t *from = args.buffers.candidates;
    uint32_t *to = args.buffers.previous_motion;
    if (vector < pixels / 4) {
        reinterpret_cast<uint4 *>(to)[vector] = reinterpret_cast<const uint4 *>(from)[vector];
    }
    if (vector < pixels % 4) {
        to[pixels - 1 - vector] = from[pixels - 1 - vector];
    }
    if (vector == 0) {
        lk_tick(&args);
    }
}

} // namespace

lk_status lk_upscaler_prepare_cuda(const lk_upscale_args *args, lk_target target) {
    if (args->packed) {
        const int blocks = lk_ceil_div(args->size[0] * args->size[1], 4 * THREADS);
        return lk::launch(tick_kernel, {blocks, THREADS}, target, *args);
    }
    const lk::launch_shape shape = {lk_ceil_div(args->size[0], lk::WARP), THREADS, 0,
                                    lk_ceil_div(args->size[1], ROWS)};
    return lk::launch(prepare_kernel, shape, target, *args);
}
