/* The end of the fused decode. A warp stages a *run* of four cells in shared memory, laid out as in
   the image, then writes it in whole 16-byte words. */
#ifndef LK_TEXTURES_STAGING_CUH
#define LK_TEXTURES_STAGING_CUH

#include <type_traits>

#include "textures/network.cuh"

namespace lk::textures {

constexpr int RUN_CELLS = 4, RUN_WIDTH = RUN_CELLS * LK_FINE_CELL;

template <lk_dtype Type>
using sample = std::conditional_t<Type == LK_UINT8, uint8_t,
                                  std::conditional_t<Type == LK_FLOAT32, uint32_t, uint16_t>>;

template <lk_dtype Type> constexpr int WORD_SAMPLES = sizeof(uint4) / sizeof(sample<Type>);

/* A row is [RUN_WIDTH][channels]. The padding puts neighbouring rows on other banks. */
template <lk_dtype Out> struct alignas(16) staged_run {
    sample<Out> rows[LK_FINE_CELL][RUN_WIDTH * OUTPUTS + 4 * WORD_SAMPLES<Out>];
};

/* The staged texels that lie inside the image. `height` may be negative. */
struct run_area {
    int x, y, width, height;

    __device__ bool is_whole() const {
        return width == RUN_WIDTH && height >= LK_FINE_CELL;
    }
};

/* A channel's samples for the upper and the lower texel, from finite outputs. */
template <lk_dtype Out>
__device__ __forceinline__ void to_samples(uint32_t (&bits)[2], float upper, float lower,
                                           lk_channel_range range) {
    const float values[] = {fmaf(upper, range.scale, range.bias),
                            fmaf(lower, range.scale, range.bias)};
    if constexpr (Out == LK_FLOAT16) {
        /* Rounding keeps order, so the clamp may follow it and take both texels at once. */
        const half2 limits = __floats2half2_rn(range.low, range.high);
        const half2 both = __floats2half2_rn(values[0], values[1]);
        bits[0] = as_bits(__hmin2(__hmax2(both, __low2half2(limits)), __high2half2(limits)));
        bits[1] = bits[0] >> 16;
    } else {
        bits[0] = lk_float_to_sample(Out, lk_clamp(values[0], range.low, range.high));
        bits[1] = lk_float_to_sample(Out, lk_clamp(values[1], range.low, range.high));
    }
}

/* Cells `first_cell` and the next. */
template <lk_dtype Out>
__device__ __forceinline__ void stage_cells(staged_run<Out> &staged, int first_cell,
                                            output_fragment (&outputs)[2],
                                            const lane_ranges &ranges, int channels) {
    constexpr int BYTES = sizeof(sample<Out>), TO_LOWER = 2 * sizeof staged_run<Out>::rows[0];
    const int lane = lane_index(), column = first_cell * LK_FINE_CELL + lane / 4 % LK_FINE_CELL;
    const uint32_t address = shared_address(&staged.rows[lane / 16][column * channels + lane % 4]);
    zero_nonfinite(outputs[0], outputs[1]);
    const auto stage_slots = [&](int first, int end) {
#pragma unroll
        for (int cell = 0; cell < 2; cell++) {
            uint32_t bits[LANE_CHANNELS][2];
#pragma unroll
            for (int slot = first; slot < end; slot++) {
                to_samples<Out>(bits[slot], outputs[cell][output_index(slot, 0)],
                                outputs[cell][output_index(slot, 1)], ranges.slots[slot]);
            }
            /* Were a slot's stores to follow one another, they would get a branch. */
#pragma unroll
            for (int lower = 0; lower < 2; lower++) {
#pragma unroll
                for (int slot = first; slot < end; slot++) {
                    const int offset = (cell * LK_FINE_CELL * channels + 4 * slot) * BYTES;
                    store_if<BYTES>(lane % 4 + 4 * slot < channels,
                                    address + offset + lower * TO_LOWER, bits[slot][lower]);
                }
            }
        }
    };
    stage_slots(0, LANE_CHANNELS - 1);
    if (channels > 4 * (LANE_CHANNELS - 1)) {
        stage_slots(LANE_CHANNELS - 1, LANE_CHANNELS);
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
    const sample<Out> *from = staged.rows[row];
    if (area.width == RUN_WIDTH && lk_is_aligned(to, sizeof(uint4))) {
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

} // namespace lk::textures

#endif
