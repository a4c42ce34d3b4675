/* Automatic exposure on the GPU: a block sums each band of rows, and then one block sums those.
   It is bound by reading the frame once. */
#include "core/launch.cuh"
#include "upscaler/exposure.h"

namespace {

constexpr int THREADS = 256;

/* Thread 0 gets the total. */
__device__ lk_luminance sum_over_block(lk_luminance own) {
    __shared__ lk_luminance sums[THREADS];
    sums[threadIdx.x] = own;
    for (unsigned step = THREADS / 2; step > 0; step /= 2) {
        __syncthreads();
        if (threadIdx.x < step) {
            sums[threadIdx.x] = own = lk_merge_luminance(own, sums[threadIdx.x + step]);
        }
    }
    return own;
}

__global__
__launch_bounds__(THREADS) void bands_kernel(const __grid_constant__ lk_exposure_args args) {
    const int band = static_cast<int>(blockIdx.x), thread = static_cast<int>(threadIdx.x);
    const lk_luminance total = sum_over_block(lk_band_luminance(&args, band, thread, THREADS));
    if (thread == 0) {
        args.bands[band] = total;
    }
}

__global__
__launch_bounds__(THREADS) void total_kernel(const __grid_constant__ lk_exposure_args args) {
    lk_luminance own = {};
    for (int band = static_cast<int>(threadIdx.x); band < lk_band_count(&args); band += THREADS) {
        own = lk_merge_luminance(own, args.bands[band]);
    }
    const lk_luminance total = sum_over_block(own);
    if (threadIdx.x == 0) {
        *args.exposure = lk_exposure_of(total, args.key);
    }
}

} // namespace

lk_status lk_auto_exposure_cuda(const lk_exposure_args *args, lk_target target) {
    LK_TRY(lk::launch(bands_kernel, {lk_band_count(args), THREADS}, target, *args));
    return lk::launch(total_kernel, {1, THREADS}, target, *args);
}
