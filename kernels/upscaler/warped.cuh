/* The warped history on its way from warp to blend, on a GPU.

   It lies in the caller's output, which blend overwrites tile by tile. A tile also reads the pixels
   around it, so each tile's first and last columns and rows have a copy, in the *seams*. */
#ifndef LK_UPSCALER_WARPED_CUH
#define LK_UPSCALER_WARPED_CUH

#include "core/tensor_core.cuh"
#include "upscaler/blend.h"

namespace lk {

/* Four float16 channels. */
struct alignas(8) rgba {
    half2 rg, ba;

    __device__ __forceinline__ static rgba of(uint64_t halves) {
        return {as_half2(static_cast<uint32_t>(halves)),
                as_half2(static_cast<uint32_t>(halves >> 32))};
    }

    __device__ __forceinline__ static rgba of(lk_texel texel) {
        return {__floats2half2_rn(texel.v[0], texel.v[1]),
                __floats2half2_rn(texel.v[2], texel.v[3])};
    }

    __device__ __forceinline__ uint64_t bits() const {
        return as_bits(rg) | uint64_t{as_bits(ba)} << 32;
    }

    __device__ __forceinline__ lk_texel floats() const {
        return {{__low2float(rg), __high2float(rg), __low2float(ba), __high2float(ba)}};
    }

    /* Red and blue, less green. */
    __device__ __forceinline__ half2 chroma() const {
        return __hsub2_rn(__lows2half2(rg, ba), __high2half2(rg));
    }

    __device__ __forceinline__ rgba operator+(const rgba &other) const {
        return {__hadd2_rn(rg, other.rg), __hadd2_rn(ba, other.ba)};
    }

    __device__ __forceinline__ rgba operator-(const rgba &other) const {
        return {__hsub2_rn(rg, other.rg), __hsub2_rn(ba, other.ba)};
    }

    /* Both halves of `weight` are the same. */
    __device__ __forceinline__ rgba plus(half2 weight, const rgba &other) const {
        return {__hfma2(weight, other.rg, rg), __hfma2(weight, other.ba, ba)};
    }
};

/* In one access, which half2's own copies would not be. */
__device__ __forceinline__ rgba load(const uint2 &from) {
    const uint2 words = from;
    return {as_half2(words.x), as_half2(words.y)};
}

__device__ __forceinline__ uint2 words_of(const rgba &color) {
    return {as_bits(color.rg), as_bits(color.ba)};
}

/* With an alpha of 0. */
__device__ __forceinline__ uint2 read_color(const lk_colors &from, int index) {
    return {from.red_green[index], from.blue[index]};
}

__device__ __forceinline__ void write_color(const lk_colors &to, int index, uint2 color) {
    to.red_green[index] = color.x;
    to.blue[index] = static_cast<uint16_t>(color.y);
}

/* `line` is a tile's first or last column if `axis` is 0, and such a row if it is 1. */
__device__ __forceinline__ int seam_index(const lk_upscale_args &args, int axis, int line,
                                          int along) {
    const int side = args.tile_size[axis], tile = line >> (__ffs(side) - 1);
    return (2 * tile + (line & 1)) * args.output_size[1 - axis] + along;
}

} // namespace lk

#endif
