/* lk_locate and lk_gather on a GPU, for packed planes and positions whose reads all lie inside
   them. With no clamps and no tests they take far fewer instructions, and give the same bits. */
#ifndef LK_UPSCALER_INTERIOR_CUH
#define LK_UPSCALER_INTERIOR_CUH

#include "upscaler/math.h"
#include "upscaler/packed_plane.cuh"

namespace lk::interior {

__device__ __forceinline__ lk_position locate(const lk_frame_inputs &inputs, int x, int y) {
    const int depth_pitch = static_cast<int>(inputs.depth.row_stride);
    const float *depths = static_cast<const float *>(inputs.depth.data);
    const packed_plane<uint32_t> motions(inputs.motion);
    float least = __ldg(&depths[y * depth_pitch + x]), most = least;
    int least_at = 0, most_at = 0;
#pragma unroll
    for (int i = 0; i < 9; i++) {
        if (i != 4) {
            const float depth = __ldg(&depths[(y + i / 3 - 1) * depth_pitch + x] + (i % 3 - 1));
            const int step = (i / 3 - 1) * motions.pitch + i % 3 - 1;
            least_at = depth < least ? step : least_at;
            most_at = depth > most ? step : most_at;
            least = depth < least ? depth : least;
            most = depth > most ? depth : most;
        }
    }
    const int steps[3] = {inputs.reversed_depth ? most_at : least_at,
                          inputs.reversed_depth ? least_at : most_at, 0};
    lk_position at = {{x, y}};
#pragma unroll
    for (int k = 0; k < 3; k++) {
        const lk_texel motion = lk_unpack_texel(__ldg(motions.at(x + steps[k], y)), 2);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            at.candidates[k][i] = lk_in_output_pixels(&inputs.axes[i], motion.v[i]);
        }
    }
    return at;
}

/* In render pixels, how much further than its motion a position's reads may lie from it. */
__device__ __forceinline__ float margin(const lk_frame_inputs &inputs, const lk_moment &now,
                                        int i) {
    const float texel = lk_inverse(inputs.axes[i].history_per_pixel);
    return fabsf(now.jitter[i]) + fabsf(now.jitter_change[i]) + 0.5f * texel + 1.0f;
}

/* Whether all the reads of `gather` are inside their planes. NaN is not. */
__device__ __forceinline__ bool holds(const lk_frame_inputs &inputs, const float (&margins)[2],
                                      const lk_position &at) {
    bool inside = true;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const lk_frame_axis &axis = inputs.axes[i];
        const int room = lk_min(at.pixel[i], axis.size - 1 - at.pixel[i]);
        const float reach = (static_cast<float>(room) - margins[i]) * axis.scale;
#pragma unroll
        for (const auto &candidate : at.candidates) {
            inside &= fabsf(candidate[i]) <= reach;
        }
    }
    return inside;
}

/* As lk_taps_at. */
__device__ __forceinline__ lk_taps taps_at(int base, float offset) {
    lk_taps taps;
    taps.first = base + lk_floor(offset, &taps.weight);
    taps.second = taps.first + 1;
    return taps;
}

/* As lk_bilinear. */
template <typename Texel>
__device__ __forceinline__ lk_texel bilinear(const lk_image &image, lk_footprint at) {
    const packed_plane<Texel> from(image);
    const Texel *upper = from.at(at.x.first, at.y.first), *lower = upper + from.pitch;
    lk_texel sum = {};
#pragma unroll
    for (int corner = 0; corner < 4; corner++) {
        const Texel halves = __ldg((corner & 2 ? lower : upper) + corner % 2);
        sum = lk_add_texel(sum, lk_corner_weight(at, corner),
                           lk_unpack_texel(halves, sizeof halves / 2));
    }
    return sum;
}

__device__ __forceinline__ void gather(const lk_frame_inputs &inputs, const lk_moment &now,
                                       const lk_position &at, float *gathered) {
    const uint64_t color = __ldg(packed_plane<uint64_t>(inputs.color).at(at.pixel[0], at.pixel[1]));
    lk_taps taps[2];
#pragma unroll
    for (int k = 0; k < LK_HISTORIES; k++) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            int base;
            const float offset = lk_history_offset(&inputs, &now, &at, k, i, &base);
            taps[i] = taps_at(base, offset);
        }
        const lk_texel history = bilinear<uint64_t>(inputs.history, {taps[0], taps[1]});
        gathered[LK_AT_USABLE + k] = 1.0f;
#pragma unroll
        for (int c = 0; c < 3; c++) {
            gathered[LK_AT_HISTORY + 3 * k + c] = history.v[c];
        }
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
        taps[i] = taps_at(at.pixel[i], lk_previous_offset(&inputs, &now, &at, i));
    }
    const lk_texel state = bilinear<uint64_t>(inputs.state, {taps[0], taps[1]});
    const lk_texel motion = bilinear<uint32_t>(inputs.previous_motion, {taps[0], taps[1]});
    const lk_texel own = lk_unpack_texel(color, 4);
#pragma unroll
    for (int c = 0; c < 4; c++) {
        gathered[LK_AT_STATE + c] = state.v[c];
        if (c < 3) {
            gathered[LK_AT_COLOR + c] = own.v[c];
        }
    }
    gathered[LK_AT_CHANGE] = lk_squared_change(&inputs, &at, motion);
}

} // namespace lk::interior

#endif
