/* The error of a staged run against its source. A source that is laid out as the result is copied
   to shared memory while the run is decoded; any other is read sample by sample afterwards. */
#ifndef LK_TEXTURES_RUN_ERROR_CUH
#define LK_TEXTURES_RUN_ERROR_CUH

#include <cuda_pipeline.h>

#include "textures/staging.cuh"

namespace lk::textures {

/* Whether every row of a whole run is a sequence of aligned words of `Out`. */
template <lk_dtype Out> inline bool has_words(const lk_image &image, int channels) {
    return image.dtype == Out && image.channel_stride == 1 && image.texel_stride == channels &&
           image.row_stride % WORD_SAMPLES<Out> == 0 && lk_is_aligned(image.data, sizeof(uint4));
}

/* For a whole run. Eight lanes copy each row. */
template <lk_dtype Out>
__device__ __forceinline__ void start_copy(staged_run<Out> &copy, const lk_image &source,
                                           run_area area, int channels) {
    constexpr int BYTES = sizeof(sample<Out>);
    const int row = lane_index() / 8, first = lane_index() % 8;
    const auto *from =
        reinterpret_cast<const uint4 *>(static_cast<const sample<Out> *>(source.data) +
                                        (area.y + row) * source.row_stride + area.x * channels);
#pragma unroll
    for (int i = 0; i < OUTPUTS * BYTES; i += 8) {
        if (first + i < channels * BYTES) {
            __pipeline_memcpy_async(reinterpret_cast<uint4 *>(copy.rows[row]) + first + i,
                                    from + first + i, sizeof(uint4));
        }
    }
    __pipeline_commit();
}

/* A lane owns one channel of every `step`-th column, starting at `first`. */
struct lane_share {
    int channel, first, step;

    /* The quotients are exact, and far cheaper than those of integers. */
    __device__ explicit lane_share(int channels) {
        const float inverse = lk_inverse(static_cast<float>(channels));
        step = static_cast<int>((WARP + 0.5f) * inverse);
        first = static_cast<int>((static_cast<float>(lane_index()) + 0.5f) * inverse);
        channel = lane_index() - first * channels;
        first = first < step ? first : RUN_WIDTH;
    }
};

/* This lane's share of a whole run's squared error, after start_copy. */
template <lk_dtype Out>
__device__ __forceinline__ float copy_error(const staged_run<Out> &copy,
                                            const staged_run<Out> &staged, lane_share share,
                                            int channels) {
    __pipeline_wait_prior(0);
    __syncwarp();
    float sums[2] = {};
#pragma unroll 2
    for (int i = share.first * channels + share.channel; i < RUN_WIDTH * channels;
         i += share.step * channels) {
#pragma unroll
        for (int row = 0; row < LK_FINE_CELL; row++) {
            const float error = lk_sample_to_float(Out, staged.rows[row][i]) -
                                lk_sample_to_float(Out, copy.rows[row][i]);
            sums[row % 2] = fmaf(error, error, sums[row % 2]);
        }
    }
    return sums[0] + sums[1];
}

/* Of `Rows` rows from `row` on. */
template <lk_dtype Source, int Rows, bool Masked, lk_dtype Out>
__device__ __forceinline__ float rows_error(const lk_texture_decode_args &args,
                                            const staged_run<Out> &staged, run_area area, int row,
                                            lane_share share) {
    const lk_image &source = args.source;
    const int channels = args.texture.channels;
    const auto *expected =
        static_cast<const sample<Source> *>(source.data) +
        lk_image_offset(&source, area.x + share.first, area.y + row, share.channel);
    const int64_t to_mask = (args.mask_channel - share.channel) * source.channel_stride;
    const int64_t to_next = share.step * source.texel_stride;
    float sum = 0.0f;
#pragma unroll 1
    for (int x = share.first; x < area.width; x += share.step) {
#pragma unroll
        for (int y = 0; y < Rows; y++) {
            const sample<Source> *here = expected + y * source.row_stride;
            const float error =
                lk_sample_to_float(Out, staged.rows[row + y][x * channels + share.channel]) -
                lk_sample_to_float(Source, __ldg(here));
            const bool hidden = Masked &&
                                lk_sample_to_float(Source, __ldg(here + to_mask)) == 0.0f &&
                                share.channel != args.mask_channel;
            sum = hidden ? sum : fmaf(error, error, sum);
        }
        expected += to_next;
    }
    return sum;
}

template <lk_dtype Source, lk_dtype Out>
__device__ __forceinline__ float run_error_as(const lk_texture_decode_args &args,
                                              const staged_run<Out> &staged, run_area area,
                                              lane_share share) {
    if (args.mask_channel < 0 && area.height >= LK_FINE_CELL) {
        return rows_error<Source, LK_FINE_CELL, false>(args, staged, area, 0, share);
    }
    float sum = 0.0f;
#pragma unroll 1
    for (int row = 0; row < lk_min(area.height, LK_FINE_CELL); row++) {
        sum += args.mask_channel < 0 ? rows_error<Source, 1, false>(args, staged, area, row, share)
                                     : rows_error<Source, 1, true>(args, staged, area, row, share);
    }
    return sum;
}

/* This lane's share of the run's squared error. */
template <lk_dtype Out>
__device__ __forceinline__ float run_error(const lk_texture_decode_args &args,
                                           const staged_run<Out> &staged, run_area area,
                                           lane_share share) {
    switch (args.source.dtype) {
    case LK_UINT8:
        return run_error_as<LK_UINT8>(args, staged, area, share);
    case LK_UINT16:
        return run_error_as<LK_UINT16>(args, staged, area, share);
    case LK_FLOAT16:
        return run_error_as<LK_FLOAT16>(args, staged, area, share);
    default:
        return run_error_as<LK_FLOAT32>(args, staged, area, share);
    }
}

/* Starts the run's source on its way while the run is decoded. */
__device__ __forceinline__ void prefetch_source(const lk_image &source, run_area area) {
    const int x = lane_index() % 8 * 2 + 1, y = lane_index() / 8;
    if (x < area.width && y < area.height) {
        prefetch(static_cast<const char *>(source.data) +
                 lk_sample_bytes(source.dtype) *
                     lk_image_offset(&source, area.x + x, area.y + y, 0));
    }
}

/* Adds the errors of a block to the result. `sums` has each thread's. */
__device__ __forceinline__ void report_errors(const lk_texture_decode_args &args,
                                              const double *sums) {
    const int thread = static_cast<int>(threadIdx.x), channels = args.texture.channels;
    __syncthreads();
    if (thread < channels && (args.valid_channels >> thread & 1) != 0) {
        double total = 0.0;
        for (int warp = 0; warp < static_cast<int>(blockDim.x / WARP); warp++) {
            for (int lane = thread; lane < WARP; lane += channels) {
                total += sums[warp * WARP + lane];
            }
        }
        atomicAdd(&args.mse[thread], total / (args.region.width * args.region.height));
    }
}

} // namespace lk::textures

#endif
