/* A camera's rays on the GPU. A thread owns a pixel, and a warp a tile of 8x4, whose rays meet the
   same voxels at about the same time and so share cache lines. Nothing sits in shared memory. */
#include "core/launch.cuh"
#include "voxels/walk.h"

namespace {

using namespace lk;

constexpr int TILE_WIDTH = 8, TILE_HEIGHT = 8, THREADS = TILE_WIDTH * TILE_HEIGHT;

__device__ __forceinline__ int2 own_pixel() {
    return {static_cast<int>(blockIdx.x * TILE_WIDTH + threadIdx.x % TILE_WIDTH),
            static_cast<int>(blockIdx.y * TILE_HEIGHT + threadIdx.x / TILE_WIDTH)};
}

template <int BASIS>
__global__
__launch_bounds__(THREADS) void frame_kernel(const __grid_constant__ lk_frame_args args) {
    const auto [x, y] = own_pixel();
    if (x < args.view.width && y < args.view.height) {
        const lk_ray ray = lk_pixel_ray(&args, x, y);
        lk_render_ray(&args.grid, &args.march, &ray, BASIS, false, &args.out,
                      y * args.view.width + x);
    }
}

__global__
__launch_bounds__(THREADS) void weights_kernel(const __grid_constant__ lk_frame_args args) {
    const auto [x, y] = own_pixel();
    if (x < args.view.width && y < args.view.height) {
        lk_weigh_pixel(&args, x, y);
    }
}

launch_shape tiles(const lk_view &view) {
    return {lk_ceil_div(view.width, TILE_WIDTH), THREADS, 0, lk_ceil_div(view.height, TILE_HEIGHT)};
}

} // namespace

lk_status lk_voxel_frame_cuda(const lk_frame_args *args, lk_target target) {
    const int basis = args->grid.basis;
    const auto kernel = basis == 9   ? frame_kernel<9>
                        : basis == 4 ? frame_kernel<4>
                                     : frame_kernel<1>;
    return launch(kernel, tiles(args->view), target, *args);
}

lk_status lk_voxel_weights_cuda(const lk_frame_args *args, lk_target target) {
    return launch(weights_kernel, tiles(args->view), target, *args);
}
