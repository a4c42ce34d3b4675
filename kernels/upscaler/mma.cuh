/* The upscaler's layers as float16 products, on fragments as in tensor_core.cuh.

   For sm_90a the four warps of a group multiply together, and the weights must be in shared memory.
   Elsewhere each warp multiplies alone, and they may be anywhere. Products lie between
   begin_products and end_products, and their fragments may not be touched until finish_products. */
#ifndef LK_UPSCALER_MMA_CUH
#define LK_UPSCALER_MMA_CUH

#include <type_traits>

#include "upscaler/ptx.cuh"

namespace lk {

template <typename... Fragments>
__device__ __forceinline__ void begin_products([[maybe_unused]] Fragments &...fragments) {
#if LK_HAS_WGMMA
    (pin(fragments), ...);
    wgmma::fence();
#endif
}

__device__ __forceinline__ void end_products() {
#if LK_HAS_WGMMA
    wgmma::commit();
#endif
}

/* OUTPUTS is as stored. Fewer may be computed. */
template <int INPUTS, int OUTPUTS> struct alignas(16) dense {
    /* Word 4g + t of a block holds inputs 2t and 2t + 1 of output g. */
    uint32_t blocks[INPUTS / 16][OUTPUTS / 8][2][WARP];
    uint32_t bias[OUTPUTS / 2];

    /* That of words 2j and 2j + 1 of this lane's sums. */
    __device__ __forceinline__ uint32_t bias_of(int j) const {
        return bias[4 * j + lane_index() % 4];
    }

#if LK_HAS_WGMMA
    __device__ __forceinline__ uint64_t operand(int step) const {
        return wgmma::operand(shared_address(this), BLOCK_BYTES, 2 * BLOCK_BYTES) +
               step * (sizeof blocks[0] / 16);
    }

    /* As `multiply`, where two e4m3 codes take the place of each weight and each input. */
    __device__ __forceinline__ void add_products_of_codes(uint32_t (&sums)[16],
                                                          const uint32_t *four, int step) const {
        wgmma::codes_from_registers(sums, four, operand(step));
    }
#endif

    /* The products of inputs 16 step to 16 step + 15 are added to `sums`. Without ADD, those must
       be zero, and Hopper does not read them. */
    template <bool ADD, typename Sum, int SUMS>
    __device__ __forceinline__ void multiply(Sum (&sums)[SUMS], const uint32_t *four,
                                             int step) const {
#if LK_HAS_WGMMA
        wgmma::from_registers<false, ADD>(sums, four, operand(step));
#else
        constexpr int OF_BLOCK = std::is_same_v<Sum, float> ? 4 : 2;
#pragma unroll
        for (int j = 0; j < SUMS / OF_BLOCK; j++) {
            const uint32_t columns[2] = {blocks[step][j][0][lane_index()],
                                         blocks[step][j][1][lane_index()]};
            mma(&sums[OF_BLOCK * j], four, columns);
        }
#endif
    }

    /* Starts sums = inputs weights, without the bias. */
    template <typename Sum, int SUMS>
    __device__ __forceinline__ void start(Sum (&sums)[SUMS], uint32_t (&inputs)[INPUTS / 4]) const {
#pragma unroll
        for (Sum &sum : sums) {
            sum = 0;
        }
        begin_products(inputs);
        multiply<false>(sums, inputs, 0);
#pragma unroll
        for (int step = 1; step < INPUTS / 16; step++) {
            multiply<true>(sums, &inputs[4 * step], step);
        }
        end_products();
    }
};

/* A lane's share of a layer's bias, for sums of so many words. */
template <int SUMS> struct biases {
    half2 pairs[SUMS / 2];

    template <typename Layer> __device__ __forceinline__ explicit biases(const Layer &layer) {
#pragma unroll
        for (int j = 0; j < SUMS / 2; j++) {
            pairs[j] = as_half2(layer.bias_of(j));
        }
    }

    template <bool RECTIFY> __device__ __forceinline__ void add_to(uint32_t (&sums)[SUMS]) const {
#pragma unroll
        for (int i = 0; i < SUMS; i++) {
            const half2 sum = as_half2(sums[i]), bias = pairs[i / 2];
            sums[i] = as_bits(RECTIFY ? __hfma2_relu(sum, as_half2(HALF2_ONES), bias) : sum + bias);
        }
    }
};

/* By all of a block's threads. */
template <typename Layers>
__device__ __forceinline__ void start_copying(Layers &to, const void *from) {
    constexpr unsigned BYTES = sizeof to;
    for (unsigned i = threadIdx.x; i < BYTES / sizeof(uint4); i += blockDim.x) {
        start_copy(reinterpret_cast<uint4 *>(&to) + i, static_cast<const uint4 *>(from) + i);
    }
}

} // namespace lk

#endif
