/* The network's inputs for texels that lie anywhere, from latents that are values, on the GPU.

   A warp has 16 texels. Lanes 0 to 15 find their fine nodes and lanes 16 to 31 their coarse ones.
   Then the warp takes one texel a turn, and lane n owns inputs 2n and 2n + 1, so that a load
   touches two nodes and not sixteen. The inputs pass through shared memory to become a fragment. */
#ifndef LK_TEXTURES_GATHER_CUH
#define LK_TEXTURES_GATHER_CUH

#include "textures/network.cuh"
#include "textures/texels.h"

namespace lk::textures {

constexpr int WARP_ROWS = 16;

__device__ __forceinline__ bool reads_coarse() {
    return lane_index() >= FINE_PAIRS;
}

/* The four corners' taps for a pair of inputs. */
__device__ __forceinline__ uint4 corner_taps(const float *taps, int row, int pair) {
    const auto corner = [first = &taps[row * LK_TAP_ROW + 2 * pair]](int c) {
        return lk_pack_halves(first[c * LK_FINE_INPUTS], first[c * LK_FINE_INPUTS + 1]);
    };
    return {corner(0), corner(1), corner(2), corner(3)};
}

__device__ __forceinline__ uint32_t offset_pair(const lk_texture &texture, int level, int pair) {
    const int at = (level - 1) * LK_WIDTH + 2 * pair;
    return level > 0 ? lk_pack_halves(texture.offsets[at], texture.offsets[at + 1]) : 0;
}

/* What a block keeps of the texture, besides the network. */
struct gather_tables {
    uint4 taps[LK_MAX_TAP_ROWS][FINE_PAIRS]; /* the four corners' */
    uint2 lanes[LK_MAX_LEVELS][WARP];        /* offsets, and the first feature */
    lk_mip mips[LK_MAX_LEVELS];

    /* This lane's, for a stencil's detail. Meaningless where it reads the coarse grid. */
    __device__ uint4 taps_of(uint32_t detail) const {
        return taps[reads_coarse() ? 0 : detail][lane_index() % FINE_PAIRS];
    }

    /* For the whole block, before a barrier. */
    __device__ __forceinline__ void load(const lk_texture &texture) {
        const int thread = static_cast<int>(threadIdx.x), threads = static_cast<int>(blockDim.x);
        const lk_chain &chain = texture.chain;
        for (int i = thread; i < chain.tap_rows * FINE_PAIRS; i += threads) {
            const int row = i / FINE_PAIRS, pair = i % FINE_PAIRS;
            taps[row][pair] = corner_taps(texture.taps, row, pair);
        }
        for (int level = thread / WARP; level < chain.levels; level += threads / WARP) {
            const int lane = lane_index();
            const unsigned features = chain.mips[level].grids[lane / FINE_PAIRS].features;
            lanes[level][lane] = {offset_pair(texture, level, lane),
                                  2 * (lane % FINE_PAIRS) % features};
            if (lane == 0) {
                mips[level] = chain.mips[level];
            }
        }
    }
};

/* A warp's texels: [row][fine or coarse]. */
struct warp_stencils {
    uint4 corners[WARP_ROWS][2];
    uint2 details[WARP_ROWS][2]; /* the level; the row of taps, or both fractions as float16 */

    /* `texel` is that of row `lane % 16`. */
    __device__ __forceinline__ void set(const gather_tables &tables, lk_texel texel) {
        const int row = lane_index() % WARP_ROWS, coarse = lane_index() / WARP_ROWS;
        const lk_stencil stencil = lk_stencil_of(tables.mips, texel, coarse);
        const int *nodes = stencil.corners;
        __syncwarp();
        corners[row][coarse] = make_uint4(nodes[0], nodes[1], nodes[2], nodes[3]);
        details[row][coarse] = make_uint2(
            texel.level, coarse ? lk_pack_halves(stencil.right, stencil.down) : stencil.tap);
        __syncwarp();
    }
};

/* What this lane needs for one texel. */
struct lane_stencil {
    unsigned corners[LK_CORNERS]; /* the index of its pair of latents */
    int level;
    uint32_t detail, offsets;

    __device__ lane_stencil(const warp_stencils &stencils, const gather_tables &tables, int row) {
        const uint4 nodes = stencils.corners[row][reads_coarse()];
        const uint2 details = stencils.details[row][reads_coarse()];
        const uint2 own = tables.lanes[details.x][lane_index()];
        corners[0] = nodes.x + own.y;
        corners[1] = nodes.y + own.y;
        corners[2] = nodes.z + own.y;
        corners[3] = nodes.w + own.y;
        level = static_cast<int>(details.x);
        detail = details.y;
        offsets = own.x;
    }
};

/* A warp's 16 rows of 32 pairs. The swizzle spreads both a row and a fragment over all banks. */
struct warp_rows {
    uint32_t pairs[WARP_ROWS][WARP];

    __device__ uint32_t &of_lane(int row) {
        return pairs[row][lane_index() ^ row % 8 * 4];
    }

    __device__ uint32_t &of_fragment(int i) {
        const int g = lane_index() / 4;
        return pairs[g + i % 2 * 8][(i / 2 ^ g) * 4 + lane_index() % 4];
    }
};

/* Both have the roundings of decode.cu, so that a texel gets the same bits either way. */
__device__ __forceinline__ half2 fine_input(const half2 (&nodes)[LK_CORNERS], uint4 taps,
                                            half2 offsets) {
    half2 sum = __hfma2(as_half2(taps.x), nodes[0], offsets);
    sum = __hfma2(as_half2(taps.z), nodes[2], sum);
    sum = __hfma2(as_half2(taps.y), nodes[1], sum);
    return __hfma2(as_half2(taps.w), nodes[3], sum);
}

__device__ __forceinline__ half2 coarse_input(const half2 (&nodes)[LK_CORNERS], half2 fractions,
                                              half2 offsets) {
    const half2 right = __low2half2(fractions), down = __high2half2(fractions);
    const half2 upper = __hfma2(__hsub2(nodes[1], nodes[0]), right, nodes[0]);
    const half2 lower = __hfma2(__hsub2(nodes[3], nodes[2]), right, nodes[2]);
    return __hadd2(__hfma2(__hsub2(lower, upper), down, upper), offsets);
}

/* Leaves in `nodes` what this lane read of each texel. Loads go out `Batch` texels at a time. */
template <int Batch>
__device__ __forceinline__ void
gather_inputs(hidden_fragment &inputs, half2 (&nodes)[WARP_ROWS][LK_CORNERS], warp_rows &staged,
              const warp_stencils &stencils, const gather_tables &tables,
              const lk_texture &texture) {
#pragma unroll
    for (int first = 0; first < WARP_ROWS; first += Batch) {
        float2 loaded[Batch][LK_CORNERS];
        uint32_t details[Batch], offsets[Batch];
#pragma unroll
        for (int i = 0; i < Batch; i++) {
            const lane_stencil mine(stencils, tables, first + i);
            details[i] = mine.detail;
            offsets[i] = mine.offsets;
#pragma unroll
            for (int c = 0; c < LK_CORNERS; c++) {
                loaded[i][c] = latent_pair(texture, mine.corners[c]);
            }
        }
#pragma unroll
        for (int i = 0; i < Batch; i++) {
#pragma unroll
            for (int c = 0; c < LK_CORNERS; c++) {
                nodes[first + i][c] = __float22half2_rn(loaded[i][c]);
            }
            const half2 offset = as_half2(offsets[i]);
            const half2 fine = fine_input(nodes[first + i], tables.taps_of(details[i]), offset);
            const half2 coarse = coarse_input(nodes[first + i], as_half2(details[i]), offset);
            staged.of_lane(first + i) = as_bits(reads_coarse() ? coarse : fine);
        }
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < LK_WIDTH / 4; i++) {
        inputs[i] = staged.of_fragment(i);
    }
}

struct value_reader {
    using tables = gather_tables;
    warp_stencils stencils;
    warp_rows staged;

    /* `texel` is that of row `lane % 16`. */
    template <bool OneLevel>
    __device__ __forceinline__ void read(hidden_fragment &inputs, const tables &known,
                                         const lk_texture &texture, lk_texel texel) {
        half2 nodes[WARP_ROWS][LK_CORNERS];
        stencils.set(known, texel);
        gather_inputs<4>(inputs, nodes, staged, stencils, known, texture);
        __syncwarp();
    }
};

/* From lanes 0 to 15, which each hold a row's, to the lanes of a fragment. */
__device__ __forceinline__ float of_fragment_row(float value, int lower) {
    return __shfl_sync(ALL_LANES, value, lane_index() / 4 + 8 * lower);
}

} // namespace lk::textures

#endif
