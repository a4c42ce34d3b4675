/* The network on the GPU: its weights in shared memory, and its layers on fragments.
   A warp's 16 rows are texels: in the tiled kernels those of one fine cell, row by row. */
#ifndef LK_TEXTURES_NETWORK_CUH
#define LK_TEXTURES_NETWORK_CUH

#include "core/tensor_core.cuh"
#include "textures/stages.h"

namespace lk::textures {

constexpr int OUTPUTS = LK_TEXTURE_CHANNELS;
constexpr int FINE_PAIRS = LK_FINE_INPUTS / 2; /* a half2 holds two neighbouring inputs */
constexpr int LANE_FINE = FINE_PAIRS / 4;      /* those of a texel that one lane holds */
constexpr int LANE_CHANNELS = 4;               /* outputs of a texel that one lane holds */

using hidden_fragment = uint32_t[LK_WIDTH / 4];
using output_fragment = float[OUTPUTS / 2];

/* With u = v / 1.5, hardGELU(v) is 0.75 (u clamp(u, -1, 1) + u): a minimum and a multiply-add,
   which run on different pipes. Both constants are folded into the layers, by these factors. */
__device__ __forceinline__ constexpr float bias_factor(int layer_number) {
    return layer_number < 2 ? 1.0f / 1.5f : 1.0f;
}

__device__ __forceinline__ constexpr float weight_factor(int layer_number) {
    return bias_factor(layer_number) * (layer_number > 0 ? 0.75f : 1.0f);
}

struct network {
    layer<LK_WIDTH> hidden[2];
    layer<OUTPUTS> output;
    float4 ranges[OUTPUTS]; /* an lk_channel_range each */
};

/* Output column 8j + 2t + e computes channel 4(2j + e) + t. The lanes of a texel then share its
   channels evenly, and a texture with few channels skips whole registers. */
__device__ __forceinline__ int channel_of_column(int column) {
    return column / 8 * 8 + column % 2 * 4 + column % 8 / 2;
}

/* Where an output fragment keeps channel 4 * slot + t of row g + 8 * lower. */
__device__ __forceinline__ constexpr int output_index(int slot, int lower) {
    return slot / 2 * 4 + lower * 2 + slot % 2;
}

__device__ __forceinline__ lk_channel_range range_of(const network &net, int channel) {
    const float4 range = net.ranges[channel];
    return {range.x, range.y, range.z, range.w};
}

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

/* The row of `weights` that lies at `place` of the three layers, taken end to end. */
__device__ __forceinline__ int row_at(int place) {
    return place < LK_OUTPUT_ROW ? place : LK_OUTPUT_ROW + channel_of_column(place - LK_OUTPUT_ROW);
}

__device__ __forceinline__ uint32_t (&block_row(network &net, int number))[9][WARP] {
    return number < LK_OUTPUT_ROW / 8 ? net.hidden[number / 8].blocks[number % 8]
                                      : net.output.blocks[number % 8];
}

/* Each warp takes whole columns of blocks. */
template <lk_dtype Stored, int Threads>
__device__ __forceinline__ void load_weights(network &net, const lk_texture &texture) {
    const int lane = lane_index();
#pragma unroll 1
    for (int column = static_cast<int>(threadIdx.x / WARP); column < LK_WIDTH / 8;
         column += Threads / WARP) {
        uint32_t pairs[LK_NEURONS / 8];
#pragma unroll
        for (int i = 0; i < LK_NEURONS / 8; i++) {
            const int row =
                8 * i + (i < LK_OUTPUT_ROW / 8 ? lane / 4 : channel_of_column(lane / 4));
            const int index = row * LK_WIDTH + 8 * column + lane % 4 * 2;
            const float scale =
                weight_factor(i / 8) * (texture.weight_scales ? texture.weight_scales[row] : 1.0f);
            pairs[i] = lk_pack_halves(scale * lk_stored_weight(texture.weights, Stored, index),
                                      scale * lk_stored_weight(texture.weights, Stored, index + 1));
        }
#pragma unroll
        for (int i = 0; i < LK_NEURONS / 8; i++) {
            block_row(net, i)[column][lane] = pairs[i];
        }
    }
}

/* Ranges are narrowed to `dtype`. A bias is split in two float16 terms, to keep its precision. */
__device__ __forceinline__ void load_biases_and_ranges(network &net, const lk_texture &texture,
                                                       lk_dtype dtype) {
    const int thread = static_cast<int>(threadIdx.x);
    for (int place = thread; place < LK_NEURONS; place += static_cast<int>(blockDim.x)) {
        const float bias = 0.5f * bias_factor(place / LK_WIDTH) * texture.biases[row_at(place)];
        const uint32_t terms = lk_pack_halves(bias, bias - __half2float(__float2half_rn(bias)));
        reinterpret_cast<uint4 *>(block_row(net, place / 8)[8])[place % 8] =
            make_uint4(terms, 0, 0, 0);
    }
    if (thread < OUTPUTS) {
        const lk_channel_range range = lk_range_of(&texture, thread, dtype);
        net.ranges[thread] = make_float4(range.scale, range.bias, range.low, range.high);
    }
}

/* For the whole block; it ends with a barrier. */
template <int Threads>
__device__ __forceinline__ void load_network(network &net, const lk_texture &texture,
                                             lk_dtype dtype) {
    switch (texture.weight_dtype) {
    case LK_INT8:
        load_weights<LK_INT8, Threads>(net, texture);
        break;
    case LK_E4M3:
        load_weights<LK_E4M3, Threads>(net, texture);
        break;
    case LK_FLOAT16:
        load_weights<LK_FLOAT16, Threads>(net, texture);
        break;
    default:
        load_weights<LK_FLOAT32, Threads>(net, texture);
    }
    load_biases_and_ranges(net, texture, dtype);
    publish_stores();
    __syncthreads();
}

__device__ __forceinline__ half2 clamp_to_one(uint32_t pair) {
#if __CUDA_ARCH__ >= 860
    uint32_t clamped;
    asm("min.xorsign.abs.f16x2 %0, %1, %2;" : "=r"(clamped) : "r"(pair), "r"(HALF2_ONES));
    return as_half2(clamped);
#else
    return __hmax2(__hmin2(as_half2(pair), as_half2(HALF2_ONES)), __hneg2(as_half2(HALF2_ONES)));
#endif
}

__device__ __forceinline__ void activate(hidden_fragment &values, const hidden_fragment &raw) {
#pragma unroll
    for (int i = 0; i < LK_WIDTH / 4; i++) {
        values[i] = as_bits(__hfma2(as_half2(raw[i]), clamp_to_one(raw[i]), as_half2(raw[i])));
    }
}

/* One test serves all values, as any that is not finite spoils their combination. */
template <typename... Fragments>
__device__ __forceinline__ void zero_nonfinite(Fragments &...outputs) {
    float all = 0.0f;
    const auto combine = [&all](const output_fragment &x) {
        all = fmaf(x[0], x[1], fmaf(x[2], x[3], fmaf(x[4], x[5], fmaf(x[6], x[7], all))));
    };
    const auto mend = [](output_fragment &x) {
#pragma unroll
        for (float &output : x) {
            output = lk_is_finite(output) ? output : 0.0f;
        }
        pin(x);
    };
    (combine(outputs), ...);
    if (__any_sync(ALL_LANES, !lk_is_finite(all))) {
        (mend(outputs), ...);
    }
}

/* To shared memory. Written as an `if`, each of these would get a branch and its own arithmetic for
   the address. */
template <int Bytes>
__device__ __forceinline__ void store_if(bool wanted, uint32_t address, uint32_t bits) {
    if constexpr (Bytes == 1) {
        asm volatile(
            "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.shared.u8 [%1], %2;}" ::"r"(int{wanted}),
            "r"(address), "r"(bits)
            : "memory");
    } else if constexpr (Bytes == 2) {
        asm volatile(
            "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.shared.u16 [%1], %2;}" ::"r"(int{wanted}),
            "r"(address), "r"(bits)
            : "memory");
    } else {
        asm volatile(
            "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.shared.u32 [%1], %2;}" ::"r"(int{wanted}),
            "r"(address), "r"(bits)
            : "memory");
    }
}

/* The activation's slope, less 1. */
__device__ __forceinline__ void find_slopes(hidden_fragment &slopes, const hidden_fragment &raw) {
#pragma unroll
    for (int i = 0; i < LK_WIDTH / 4; i++) {
        const half2 inside = __hlt2(__habs2(as_half2(raw[i])), as_half2(HALF2_ONES));
        slopes[i] = as_bits(__hfma2(as_half2(raw[i]), inside, clamp_to_one(raw[i])));
    }
}

/* Where nodes are loaded, lane n fetches inputs 2n and 2n + 1: the fine grid's, then the coarse. */
struct lane_grid {
    bool is_fine;
    lk_grid grid; /* `first` is this lane's feature of the first node */

    __device__ explicit lane_grid(const lk_texture &texture)
        : is_fine(lane_index() < FINE_PAIRS),
          grid(is_fine ? texture.chain.mips[0].grids[0] : texture.chain.mips[0].grids[1]) {
        grid.first += 2 * (lane_index() % FINE_PAIRS) % grid.features;
    }

    /* The cell of this lane's grid that holds a fine cell, along either axis. */
    __device__ int cell(int fine_cell) const {
        return is_fine ? fine_cell : fine_cell >> 1;
    }

    __device__ int index(int column, int row) const {
        return lk_node_index(grid, column, row);
    }
};

__device__ __forceinline__ float2 latent_pair(const lk_texture &texture, unsigned index) {
    const float *pair = static_cast<const float *>(texture.latents) + index;
    return make_float2(__ldg(pair), __ldg(pair + 1));
}

/* The values of the codes that start at bit `First` of each half. They go into the fraction of the
   float16 in which that bit counts an eighth. */
template <int First> __device__ __forceinline__ half2 code_values(uint32_t word) {
    static_assert(First >= 1 && First <= 6);
    uint32_t bits;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" /* (a & b) | c, which the compiler would do in two */
        : "=r"(bits)
        : "r"(word), "n"(0x000f000f << First), "r"((22 - First) * 0x04000400));
    return __hsub2(as_half2(bits), __float2half2_rn((128 >> First) + LK_LATENT_LIMIT));
}

__device__ __forceinline__ uint32_t unpack_pair(uint32_t codes) {
    return as_bits(code_values<4>(codes * 0x10010u));
}

} // namespace lk::textures

#endif
