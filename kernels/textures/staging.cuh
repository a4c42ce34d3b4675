/* The end of the fused decode. A warp stages a *run* of four cells in shared memory, laid out as in
   the image, then writes it in whole 16-byte words and measures its error. */
#ifndef LK_TEXTURES_STAGING_CUH
#define LK_TEXTURES_STAGING_CUH

#include <type_traits>

#include "textures/network.cuh"

namespace lk::textures {

constexpr int RUN_CELLS = 4, RUN_WIDTH = RUN_CELLS * LK_FINE_CELL;

template <lk_dtype Type>
using sample = std::conditional_t<Type == LK_UINT8, uint8_t,
                                  std::conditional_t<Type == LK_FLOAT32, uint32_t, uint16_t>>;

/* [LK_FINE_CELL][RUN_WIDTH][channels] */
template <lk_dtype Out> struct alignas(16) staged_run {
    sample<Out> samples[LK_FINE_CELL * RUN_WIDTH * OUTPUTS];
};

/* The staged texels that lie inside the image. `height` may be negative. */
struct run_area {
    int x, y, width, height;
};

/* The ranges of this lane's channels. */
struct lane_ranges {
    lk_channel_range slots[LANE_CHANNELS];

    __device__ explicit lane_ranges(const network &net) : slots{} {
#pragma unroll
        for (int slot = 0; slot < LANE_CHANNELS; slot++) {
            slots[slot] = range_of(net, 4 * slot + lane_index() % 4);
        }
    }
};

template <lk_dtype Out>
__device__ __forceinline__ void stage_cell(staged_run<Out> &staged, const output_fragment &outputs,
                                           const lane_ranges &ranges, int cell, int channels) {
    const int lane = lane_index();
    const int texel = lane / 16 * RUN_WIDTH + cell * LK_FINE_CELL + lane / 4 % LK_FINE_CELL;
    sample<Out> *upper = &staged.samples[texel * channels + lane % 4];
    sample<Out> *rows[] = {upper, upper + 2 * RUN_WIDTH * channels};
#pragma unroll
    for (int slot = 0; slot < LANE_CHANNELS; slot++) {
        if (slot == 0 || 4 * slot < channels) {
            const int channel = 4 * slot + lane % 4;
#pragma unroll
            for (int lower = 0; lower < 2; lower++) {
                const float value =
                    lk_channel_value(outputs[output_index(slot, lower)], ranges.slots[slot]);
                uint32_t bits[] = {lk_float_to_sample(Out, value)};
                pin(bits); /* so that the store alone is conditional, and nothing branches */
                if (channel < channels) {
                    rows[lower][4 * slot] = static_cast<sample<Out>>(bits[0]);
                }
            }
        }
    }
}

/* Eight lanes write each row. */
template <lk_dtype Out>
__device__ __forceinline__ void write_run(const lk_image &out, const staged_run<Out> &staged,
                                          run_area area, int channels) {
    constexpr int BYTES = sizeof(sample<Out>);
    const int row = lane_index() / 8, first = lane_index() % 8;
    if (row >= area.height) {
        return;
    }
    sample<Out> *to =
        static_cast<sample<Out> *>(out.data) + (area.y + row) * out.row_stride + area.x * channels;
    const sample<Out> *from = &staged.samples[row * RUN_WIDTH * channels];
    if (area.width == RUN_WIDTH && reinterpret_cast<uintptr_t>(to) % sizeof(uint4) == 0) {
#pragma unroll
        for (int i = 0; i < OUTPUTS * BYTES; i += 8) {
            if (first + i < channels * BYTES) {
                reinterpret_cast<uint4 *>(to)[first + i] =
                    reinterpret_cast<const uint4 *>(from)[first + i];
            }
        }
    } else {
#pragma unroll 1
        for (int i = first; i < area.width * channels; i += 8) {
            to[i] = from[i];
        }
    }
}

/* For the error, a lane owns one channel of every `step`-th column, starting at `first`. */
struct lane_share {
    int channel, first, step;

    __device__ explicit lane_share(int channels)
        : channel(lane_index() % channels), first(lane_index() / channels), step(WARP / channels) {
        first = first < step ? first : RUN_WIDTH;
    }
};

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
    const sample<Out> *decoded =
        &staged.samples[(row * RUN_WIDTH + share.first) * channels + share.channel];
    const int64_t to_mask = (args.mask_channel - share.channel) * source.channel_stride;
    const int64_t to_next = share.step * source.texel_stride;
    float sum = 0.0f;
#pragma unroll 1
    for (int x = share.first; x < area.width; x += share.step) {
#pragma unroll
        for (int y = 0; y < Rows; y++) {
            const sample<Source> *here = expected + y * source.row_stride;
            const float error = lk_sample_to_float(Out, decoded[y * RUN_WIDTH * channels]) -
                                lk_sample_to_float(Source, __ldg(here));
            const bool hidden = Masked &&
                                lk_sample_to_float(Source, __ldg(here + to_mask)) == 0.0f &&
                                share.channel != args.mask_channel;
            sum = hidden ? sum : fmaf(error, error, sum);
        }
        expected += to_next;
        decoded += share.step * channels;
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

/* Adds the errors of a block of one group to the result, through `sums` in shared memory. */
__device__ __forceinline__ void report_errors(const lk_texture_decode_args &args, double *sums,
                                              double sum) {
    const int thread = static_cast<int>(threadIdx.x), channels = args.texture.channels;
    __syncthreads();
    sums[thread] = sum;
    __syncthreads();
    if (thread < channels && (args.valid_channels >> thread & 1) != 0) {
        double total = 0.0;
        for (int warp = 0; warp < GROUP_WARPS; warp++) {
            for (int lane = thread; lane < WARP; lane += channels) {
                total += sums[warp * WARP + lane];
            }
        }
        atomicAdd(&args.mse[thread], total / (args.region.width * args.region.height));
    }
}

} // namespace lk::textures

#endif
