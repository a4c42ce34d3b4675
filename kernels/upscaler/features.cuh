/* The input stage's features on a GPU, for two positions of one lane, as dithered float16 pairs. */
#ifndef LK_UPSCALER_FEATURES_CUH
#define LK_UPSCALER_FEATURES_CUH

#include "upscaler/interior.cuh"
#include "upscaler/ptx.cuh"

namespace lk::features {

constexpr int PAIRS = LK_FEATURES / 2;

/* lk_dither_to_e4m3 for two features, with the results' values as float16. Those that are not
   finite give 0. Only from float32 planes can one be finite and yet too large for float16. */
template <bool PACKED>
__device__ __forceinline__ uint32_t dither(float low, float high, uint32_t offsets) {
    const auto capped = [](float value) {
        return PACKED ? value : lk_clamp(lk_finite_or_zero(value), -1024.0f, 1024.0f);
    };
    const half2 both = __floats2half2_rn(capped(low), capped(high)), two = __float2half2_rn(2.0f);
    const uint32_t pair = as_bits(both) & __hlt2_mask(__habs2(both), __float2half2_rn(INFINITY));
    const half2 cut =
        __hmin2(as_half2((pair + offsets) & 0x7f807f80u), __float2half2_rn(LK_E4M3_MAX));
    /* From 2 to 4, float16 has the spacing of e4m3's subnormals. */
    return as_bits(__hsub2_rn(__hadd2_rn(cut, two), two)) | (pair & 0x80008000u);
}

/* The same for features from 0 to 448, or NaN. */
__device__ __forceinline__ uint32_t dither_modest(float low, float high, uint32_t offsets) {
    const half2 both = __hmax2(__floats2half2_rn(low, high), as_half2(0));
    const half2 cut = as_half2((as_bits(both) + offsets) & 0x7f807f80u);
    return as_bits(__hsub2_rn(__hadd2_rn(cut, __float2half2_rn(2.0f)), __float2half2_rn(2.0f)));
}

/* Outputs are aligned to whole vectors only in the packed build. */
template <bool PACKED, typename Unit, typename Vector>
__device__ __forceinline__ void store(Unit *address, const Vector &value) {
    if constexpr (PACKED) {
        *reinterpret_cast<Vector *>(address) = value;
    } else {
        memcpy(address, &value, sizeof value);
    }
}

/* What stays the same for all of a frame's positions. */
struct frame {
    lk_moment now;
    float margins[2], raw_exposure;
};

/* In the INTERIOR, every history colour is usable. */
template <bool PACKED, bool LDR, bool INTERIOR>
__device__ __forceinline__ void find_features(const lk_embed_args &args, const frame &settings,
                                              float (&gathered)[LK_GATHERED], uint16_t noise,
                                              uint32_t (&pairs)[PAIRS]) {
    if (args.inputs.raw_exposure) {
#pragma unroll
        for (int c = LK_AT_COLOR; c < LK_AT_COLOR + 3; c++) {
            const float prepared = lk_prepared_color(gathered[c], settings.raw_exposure, LDR);
            gathered[c] = lk_half_to_float(lk_float_to_half(prepared));
        }
    }
    float features[LK_FEATURES];
    if (settings.now.exposure_ratio == 1.0f) {
        lk_finish(gathered, &settings.now, args.inputs.change_gain, LDR, true, features);
    } else {
        lk_finish(gathered, &settings.now, args.inputs.change_gain, LDR, false, features);
    }
    const uint32_t offsets = lk_dither_offset(noise) * 0x10001u;
#pragma unroll
    for (int i = 0; i < LK_FEATURES; i += 2) {
        const bool modest = INTERIOR && !LDR && i >= LK_AT_HISTORY && i + 1 < LK_AT_CHANGE;
        pairs[i / 2] = modest ? dither_modest(features[i], features[i + 1], offsets)
                              : dither<PACKED>(features[i], features[i + 1], offsets);
    }
}

/* Of a position within the frame. */
template <bool PACKED>
__device__ __forceinline__ void write_candidates(const lk_embed_args &args, const lk_position &at) {
    struct pair {
        uint16_t halves[2];
    };
    const int width = args.inputs.axes[0].size, pixels = width * args.inputs.axes[1].size;
    pair *first = reinterpret_cast<pair *>(args.candidates) + (at.pixel[1] * width + at.pixel[0]);
#pragma unroll
    for (int k = 0; k < 3; k++) {
        if (k == LK_NEAREST || !args.of_frame) {
            store<PACKED>(first + k * pixels,
                          lk_pack_halves(at.candidates[k][0], at.candidates[k][1]));
        }
    }
}

template <bool PACKED>
__device__ __forceinline__ void write_features(const lk_embed_args &args, int x, int y,
                                               const uint32_t (&pairs)[PAIRS]) {
    uint8_t *slots = &args.features[(int64_t{y} * args.inputs.axes[0].padded_size + x) * LK_SLOTS];
    uint32_t words[LK_SLOTS / 4] = {};
#pragma unroll
    for (int i = 0; i < PAIRS; i++) {
        const int slot = lk_slot_of(2 * i);
        words[slot / 4] |= to_codes(as_half2(pairs[i])) << slot % 4 * 8;
    }
    store<PACKED>(slots, uint4{words[0], words[1], words[2], words[3]});
    store<PACKED>(slots + 16, uint4{words[4], words[5], words[6], words[7]});
}

/* The features of the positions (x, y) and (x, y + 2), if the whole warp's are in the interior. */
template <bool LDR>
__device__ __forceinline__ bool try_interior(const lk_embed_args &args, const frame &settings,
                                             int x, int y, uint32_t (&pairs)[2][PAIRS]) {
    const lk_frame_inputs &inputs = args.inputs;
    const bool within =
        x > 0 && y > 0 && x + 1 < inputs.axes[0].size && y + 3 < inputs.axes[1].size;
    if (!__all_sync(ALL_LANES, within && !settings.now.reset)) {
        return false;
    }
    const uint16_t noise[2] = {lk_noise_of(args.noise, &settings.now, x, y),
                               lk_noise_of(args.noise, &settings.now, x, y + 2)};
    const lk_position at[2] = {interior::locate(inputs, x, y), interior::locate(inputs, x, y + 2)};
    if (!__all_sync(ALL_LANES, interior::holds(inputs, settings.margins, at[0]) &
                                   interior::holds(inputs, settings.margins, at[1]))) {
        return false;
    }
    float gathered[2][LK_GATHERED];
#pragma unroll
    for (int token = 0; token < 2; token++) {
        interior::gather(inputs, settings.now, at[token], gathered[token]);
    }
#pragma unroll
    for (int token = 0; token < 2; token++) {
        write_candidates<true>(args, at[token]);
        find_features<true, LDR, true>(args, settings, gathered[token], noise[token], pairs[token]);
    }
    return true;
}

/* The same for any positions. */
template <bool PACKED, bool LDR>
__device__ __forceinline__ void find_anywhere(const lk_embed_args &args, const frame &settings,
                                              int x, int top, uint32_t (&pairs)[2][PAIRS]) {
    memset(pairs[1], 0, sizeof pairs[1]);
#pragma unroll 1
    for (int y = top; y < top + 4; y += 2) {
#pragma unroll
        for (int i = 0; i < PAIRS; i++) {
            pairs[0][i] = pairs[1][i];
        }
        const lk_position at = lk_locate(&args.inputs, x, y, PACKED);
        const uint16_t noise = lk_noise_of(args.noise, &settings.now, x, y);
        float gathered[LK_GATHERED];
        lk_gather(&args.inputs, &settings.now, &at, PACKED, gathered);
        if (x < args.inputs.axes[0].size && y < args.inputs.axes[1].size) {
            write_candidates<PACKED>(args, at);
        }
        find_features<PACKED, LDR, false>(args, settings, gathered, noise, pairs[1]);
    }
}

} // namespace lk::features

#endif
