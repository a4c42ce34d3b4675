/* The loss and the update of a fitting step, on the GPU: a thread for every few pixels, and one for
   each sphere. Bytes bound both. */
#include "core/launch.cuh"
#include "spheres/fit.h"

namespace {

using namespace lk;

constexpr int THREADS = 256, PIXELS_PER_THREAD = 4;

__global__
__launch_bounds__(THREADS) void loss_kernel(const __grid_constant__ lk_fit_step_args args) {
    float sum = 0.0f;
    for (int pixel = thread_number(); pixel < lk_image_pixels(&args.call);
         pixel += static_cast<int>(gridDim.x) * THREADS) {
        sum += lk_fit_pixel(&args, pixel);
    }
    sum = warp_sum(sum);
    if (lane_index() == 0) {
        atomicAdd(args.call.squared_error, static_cast<double>(sum));
    }
}

__global__
__launch_bounds__(THREADS) void update_kernel(const __grid_constant__ lk_fit_step_args args) {
    if (thread_number() < args.call.scene.count) {
        lk_fit_sphere(&args, thread_number());
    }
}

} // namespace

lk_status lk_fit_loss_cuda(const lk_fit_step_args *args, lk_target target) {
    const int pixels = lk_image_pixels(&args->call);
    return launch(loss_kernel, {lk_ceil_div(pixels, THREADS * PIXELS_PER_THREAD), THREADS}, target,
                  *args);
}

lk_status lk_fit_update_cuda(const lk_fit_step_args *args, lk_target target) {
    return launch(update_kernel, {lk_ceil_div(args->call.scene.count, THREADS), THREADS}, target,
                  *args);
}
