/* Prepare, warp and compare on the GPU: a thread for each pixel. The first and the last are bound
   by memory, and warp by the instructions of its 36 reads. */
#include "core/launch.cuh"
#include "upscaler/resampling.h"

namespace {

constexpr int ROWS = 8, THREADS = ROWS * lk::WARP;

template <auto Pixel, bool OUTPUT>
__global__
__launch_bounds__(THREADS) void pixel_kernel(const __grid_constant__ lk_upscale_args args) {
    const int *size = OUTPUT ? args.output_size : args.size;
    const int x = static_cast<int>(blockIdx.x) * lk::WARP + lk::lane_index();
    const int y = static_cast<int>(blockIdx.y * ROWS + threadIdx.x / lk::WARP);
    if (x < size[0] && y < size[1]) {
        Pixel(&args, x, y);
    }
}

template <auto Pixel, bool OUTPUT> lk_status start(const lk_upscale_args &args, lk_target target) {
    const int *size = OUTPUT ? args.output_size : args.size;
    return lk::launch(pixel_kernel<Pixel, OUTPUT>,
                      {lk_ceil_div(size[0], lk::WARP), THREADS, 0, lk_ceil_div(size[1], ROWS)},
                      target, args);
}

} // namespace

lk_status lk_upscaler_prepare_cuda(const lk_upscale_args *args, lk_target target) {
    return start<lk_prepare_pixel, false>(*args, target);
}

lk_status lk_upscaler_warp_cuda(const lk_upscale_args *args, lk_target target) {
    return start<lk_warp_pixel, true>(*args, target);
}

lk_status lk_upscaler_compare_cuda(const lk_upscale_args *args, lk_target target) {
    return start<lk_compare_pixel, false>(*args, target);
}
