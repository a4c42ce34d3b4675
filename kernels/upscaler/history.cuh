/* Fetches the history on a GPU, for 2 x 2 output pixels that share a motion: from 7 x 8 texels in
   28 reads, where one by one they would take 144. Sums are float16, but only of the texels'
   differences from one of them, so that rounding cannot make a flat area drift. */
#ifndef LK_UPSCALER_HISTORY_CUH
#define LK_UPSCALER_HISTORY_CUH

#include "upscaler/warped.cuh"

namespace lk::history {

constexpr int SPLINE = 6;

/* 2 x 2 output pixels, in reading order. */
struct quad {
    rgba colors[4];
    float weights[4];
};

/* In both halves of a word. Knowing that, the compiler would keep one, and only one of the two
   float16 pipes can spread it. */
__device__ __forceinline__ uint32_t doubled(float value) {
    float copy[] = {value};
    pin(copy);
    return lk_pack_halves(value, copy[0]);
}

/* Texels (x, y) and (x + 1, y) of the history. If INSIDE, they are one aligned vector. */
template <bool INSIDE>
__device__ __forceinline__ void read_pair(const lk_upscale_args &args, int x, int y, int step,
                                          rgba (&pair)[2]) {
    const int width = args.output_size[0], height = args.output_size[1];
    if constexpr (INSIDE) {
        const auto *row = reinterpret_cast<const uint4 *>(&args.buffers.history[y * width + x]);
        const uint4 words = __ldg(&row[step]);
        pair[0] = {as_half2(words.x), as_half2(words.y)};
        pair[1] = {as_half2(words.z), as_half2(words.w)};
    } else {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int column = lk_clamp_index(x + 2 * step + i, width);
            pair[i] = rgba::of(args.buffers.history[lk_clamp_index(y, height) * width + column]);
        }
    }
}

/* The first pixel's 6 x 6 texels start at (left, top). Reads start at an even column. */
template <bool INSIDE>
__device__ __forceinline__ void spline(const lk_upscale_args &args, int left, int top,
                                       const float (&fractions)[2], rgba (&colors)[4]) {
    float across[SPLINE], down[SPLINE];
    lk_spline_weights(fractions[0], across);
    lk_spline_weights(fractions[1], down);
    uint32_t of_row[SPLINE], of_column[SPLINE + 1];
#pragma unroll
    for (int i = 0; i <= SPLINE; i++) {
        const float shifted = i > 0 ? across[i - 1] : 0.0f, plain = i < SPLINE ? across[i] : 0.0f;
        of_column[i] = doubled(left & 1 ? shifted : plain);
        if (i < SPLINE) {
            of_row[i] = doubled(down[i]);
        }
    }
    rgba middle = {}, sums[4] = {};
    constexpr int ORDER[] = {1, 0, 3, 2}; /* the first has the middle, and the last large weights */
#pragma unroll
    for (const int step : ORDER) {
        rgba texels[SPLINE + 1][2];
#pragma unroll
        for (int j = 0; j <= SPLINE; j++) {
            read_pair<INSIDE>(args, left & ~1, top + j, step, texels[j]);
        }
        middle = step == ORDER[0] ? texels[3][1] : middle;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int column = 2 * step + i % 2, y = i / 2;
            constexpr int OUTER_FIRST[] = {0, 5, 1, 4, 2, 3};
            rgba line = {};
#pragma unroll
            for (const int j : OUTER_FIRST) {
                line = line.plus(as_half2(of_row[j]), texels[y + j][i % 2] - middle);
            }
#pragma unroll
            for (int x = 0; x < 2; x++) {
                if (column - x >= 0 && column - x <= SPLINE) {
                    sums[2 * y + x] = sums[2 * y + x].plus(as_half2(of_column[column - x]), line);
                }
            }
        }
    }
    const half2 least = __floats2half2_rn(0, -LK_BRIGHTEST),
                most = __floats2half2_rn(1, LK_BRIGHTEST);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        colors[i] = {__hadd2_sat(middle.rg, sums[i].rg),
                     __hmin2(__hmax2(__hadd2_rn(middle.ba, sums[i].ba), least), most)};
    }
}

/* The first pixel's 2 x 2 weights start at (left, top). */
template <bool INSIDE>
__device__ __forceinline__ void bilinear(const lk_upscale_args &args, int left, int top,
                                         const float (&fractions)[2], float (&weights)[4]) {
    const int width = args.output_size[0], height = args.output_size[1];
    float lines[3][2];
#pragma unroll
    for (int j = 0; j < 3; j++) {
        const int y = INSIDE ? top + j : lk_clamp_index(top + j, height);
        const uint16_t *row = &args.buffers.weight[y * width + (INSIDE ? left : 0)];
        float three[3];
#pragma unroll
        for (int i = 0; i < 3; i++) {
            three[i] = lk_half_to_float(__ldg(&row[INSIDE ? i : lk_clamp_index(left + i, width)]));
        }
        lines[j][0] = lk_lerp(three[0], three[1], fractions[0]);
        lines[j][1] = lk_lerp(three[1], three[2], fractions[0]);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
        weights[i] = lk_lerp(lines[i / 2][i % 2], lines[i / 2 + 1][i % 2], fractions[1]);
    }
}

/* The history `motion` away from the pixels at (x, y), or else the sample at `own`. */
template <bool PACKED>
__device__ __forceinline__ quad fetch(const lk_upscale_args &args, const lk_clock &clock, int x,
                                      int y, lk_texel motion, int2 own) {
    const int width = args.output_size[0], height = args.output_size[1];
    float fractions[2];
    const int left = x + lk_floor(motion.v[0], &fractions[0]) - 2;
    const int top = y + lk_floor(motion.v[1], &fractions[1]) - 2;
    const bool inside = !clock.reset && width % 2 == 0 && left >= 0 && top >= 0 &&
                        (left & ~1) + 8 <= width && top + 7 <= height;
    quad found;
    if (inside) {
        bilinear<true>(args, left + 2, top + 2, fractions, found.weights);
        spline<true>(args, left, top, fractions, found.colors);
    } else {
        bilinear<false>(args, left + 2, top + 2, fractions, found.weights);
        spline<false>(args, left, top, fractions, found.colors);
    }
    if (clock.inverse_ratio != 1.0f) {
#pragma unroll
        for (rgba &color : found.colors) {
            lk_texel values = color.floats();
#pragma unroll
            for (int c = 0; c < 3; c++) {
                values.v[c] = lk_expose_anew(values.v[c], clock.inverse_ratio);
            }
            color = rgba::of(values);
        }
    }
    if (!inside) {
        const rgba sample = rgba::of(
            lk_sample_of(lk_color_at(&args, own.x, own.y, PACKED), clock.exposure, args.ldr));
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (clock.reset || !lk_is_on_screen(&args, x + i % 2, motion.v[0], 0) ||
                !lk_is_on_screen(&args, y + i / 2, motion.v[1], 1)) {
                found.colors[i] = sample;
                found.weights[i] = 0.0f;
            }
        }
    }
    return found;
}

} // namespace lk::history

#endif
