/* The upscaler's layers as float16 products of one warp, on fragments as in tensor_core.cuh.

   Weights come through L1 and take no shared memory. A layer stores them as tiles of 16 inputs by
   16 outputs, [inputs / 16][outputs / 16], each of which is one vector for each lane. */
#ifndef LK_UPSCALER_MMA_CUH
#define LK_UPSCALER_MMA_CUH

#include "core/tensor_core.cuh"
#include "upscaler/pipeline.h"

namespace lk {

/* OUTPUTS is as stored. Fewer may be computed. */
template <int INPUTS, int OUTPUTS> struct dense {
    uint4 tiles[INPUTS / 16][OUTPUTS / 16][WARP];
    uint32_t bias[OUTPUTS / 2];

    template <int FRAGMENTS, int SUMS>
    __device__ __forceinline__ void start(uint32_t (&sums)[FRAGMENTS][SUMS]) const {
#pragma unroll
        for (int j = 0; j < SUMS / 2; j++) {
            const uint32_t pair = __ldg(&bias[4 * j + lane_index() % 4]);
#pragma unroll
            for (int f = 0; f < FRAGMENTS; f++) {
                sums[f][2 * j] = sums[f][2 * j + 1] = pair;
            }
        }
    }

    /* Adds the products of 16 inputs, which for fragment f are at rows[f][first]. */
    template <int FRAGMENTS, int SUMS, int SIZE>
    __device__ __forceinline__ void add(uint32_t (&sums)[FRAGMENTS][SUMS],
                                        const uint32_t (*rows)[SIZE], int first, int step) const {
#pragma unroll
        for (int j = 0; j < SUMS; j += 4) {
            const uint4 tile = __ldg(&tiles[step][j / 4][lane_index()]);
            const uint32_t columns[4] = {tile.x, tile.y, tile.z, tile.w};
#pragma unroll
            for (int f = 0; f < FRAGMENTS; f++) {
                mma(&sums[f][j], &rows[f][first], &columns[0]);
                if (j + 2 < SUMS) {
                    mma(&sums[f][j + 2], &rows[f][first], &columns[2]);
                }
            }
        }
    }

    template <int FRAGMENTS, int SUMS>
    __device__ __forceinline__ void apply(uint32_t (&sums)[FRAGMENTS][SUMS],
                                          const uint32_t (&rows)[FRAGMENTS][INPUTS / 4]) const {
        start(sums);
#pragma unroll
        for (int step = 0; step < INPUTS / 16; step++) {
            add(sums, rows, 4 * step, step);
        }
    }
};

template <int FRAGMENTS, int SIZE>
__device__ __forceinline__ void rectify(uint32_t (&fragments)[FRAGMENTS][SIZE]) {
#pragma unroll
    for (int i = 0; i < FRAGMENTS * SIZE; i++) {
        uint32_t &pair = fragments[i / SIZE][i % SIZE];
        pair = as_bits(__hmax2(as_half2(pair), as_half2(0)));
    }
}

/* 16 channels of 16 pixels in shared memory. A pixel is VECTORS long: if that is odd, no two of
   eight share a bank. */
template <int VECTORS>
__device__ __forceinline__ void load_pixels(uint32_t *four, const uint4 (*pixels)[VECTORS],
                                            int step) {
    const uint4 *row = &pixels[lane_index() % 16][2 * step + lane_index() / 16];
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])
                 : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(row)))
                 : "memory");
}

} // namespace lk

#endif
