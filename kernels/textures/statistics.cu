/* Channel statistics, and the error of a decoded region, on the GPU. A block owns a band of rows
   and a thread one channel of every 32nd texel in it. Both are rare, and written for brevity. */
#include "core/launch.cuh"
#include "textures/stages.h"

namespace {

constexpr int TEXELS = 32, THREADS = TEXELS * LK_TEXTURE_CHANNELS;

__global__ __launch_bounds__(THREADS) void statistics_kernel(lk_texture_statistics_args args) {
    __shared__ lk_channel_summary summaries[TEXELS][LK_TEXTURE_CHANNELS];
    const int band = static_cast<int>(blockIdx.x), thread = static_cast<int>(threadIdx.x);
    const int channel = thread % LK_TEXTURE_CHANNELS, first = thread / LK_TEXTURE_CHANNELS;

    lk_channel_summary summary = lk_empty_summary();
    for (int y = band; channel < args.channels && y < args.height; y += LK_STATISTICS_BANDS) {
        for (int x = first; x < args.width; x += TEXELS) {
            summary = lk_summary_with(summary, lk_image_read(&args.source, x, y, channel));
        }
    }
    summaries[first][channel] = summary;
    __syncthreads();
    if (thread < args.channels) {
        for (int other = 1; other < TEXELS; other++) {
            summary = lk_merge_summaries(summary, summaries[other][channel]);
        }
        args.summaries[band * args.channels + channel] = summary;
    }
}

__global__ __launch_bounds__(THREADS) void measure_kernel(
    const __grid_constant__ lk_texture_decode_args args) {
    const int channel = static_cast<int>(threadIdx.x) % LK_TEXTURE_CHANNELS;
    const int first = static_cast<int>(threadIdx.x) / LK_TEXTURE_CHANNELS;
    const bool exists = channel < args.texture.channels;
    const lk_region region = args.region;
    double sum = 0.0;
    for (int y = static_cast<int>(blockIdx.x); exists && y < region.height;
         y += LK_STATISTICS_BANDS) {
#pragma unroll 4
        for (int x = first; x < region.width; x += TEXELS) {
            sum += lk_squared_error(&args, x, y, channel);
        }
    }
    __shared__ double sums[TEXELS][LK_TEXTURE_CHANNELS];
    sums[first][channel] = sum;
    __syncthreads();
    if (first == 0 && exists) {
        for (int other = 1; other < TEXELS; other++) {
            sum += sums[other][channel];
        }
        atomicAdd(&args.mse[channel], sum / (region.width * region.height));
    }
}

} // namespace

lk_status lk_measure_cuda(const lk_texture_decode_args *args, lk_target target) {
    return lk::launch(measure_kernel, {LK_STATISTICS_BANDS, THREADS}, target, *args);
}

lk_status lk_statistics_cuda(const lk_texture_statistics_args *args, lk_target target) {
    return lk::launch(statistics_kernel, {LK_STATISTICS_BANDS, THREADS}, target, *args);
}
