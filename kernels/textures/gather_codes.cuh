/* The network's inputs for texels that lie anywhere, from packed latents, on the GPU.

   A warp has 16 texels. Lanes 0 to 15 fetch a texel's four fine nodes each, and lanes 16 to 31 its
   coarse ones, in whole words. They regroup the codes into *quads*: a word with one pair of
   features at all four corners. These pass through shared memory to the lanes that hold their
   inputs in the fragment, which is how features come to repeat. */
#ifndef LK_TEXTURES_GATHER_CODES_CUH
#define LK_TEXTURES_GATHER_CODES_CUH

#include "textures/gather.cuh"

namespace lk::textures {

constexpr int LANE_PAIRS = LK_WIDTH / 8; /* of one texel's inputs, in a fragment */
constexpr int CHUNK_FEATURES = 16;

/* What a block keeps of the texture, besides the network. */
struct code_tables {
    /* [row][j][copy][t]: the four corners'. The two texels that a quarter of the warp reads at
       once use different copies, and so different banks. */
    uint4 taps[LK_MAX_TAP_ROWS][LANE_FINE][2][4];
    uint4 offsets[LK_MAX_LEVELS][2][4];
    uint2 places[LK_MAX_LEVELS][4]; /* [level][t]: a byte for each pair, which locates its quad */
    lk_mip mips[LK_MAX_LEVELS];

    /* For the whole block, before a barrier. */
    __device__ __forceinline__ void load(const lk_texture &texture) {
        const int thread = static_cast<int>(threadIdx.x), threads = static_cast<int>(blockDim.x);
        const lk_chain &chain = texture.chain;
        for (int i = thread; i < chain.tap_rows * FINE_PAIRS; i += threads) {
            const int row = i / FINE_PAIRS, pair = i % FINE_PAIRS;
            auto &copies = taps[row][pair / 4];
            copies[0][pair % 4] = copies[1][pair % 4] = corner_taps(texture.taps, row, pair);
        }
        for (int level = thread / WARP; level < chain.levels; level += threads / WARP) {
            const int pair = lane_index(), j = pair / 4, t = pair % 4;
            const int features = chain.mips[level].grids[reads_coarse()].features;
            const int quad = reads_coarse() * FINE_PAIRS + pair % FINE_PAIRS % (features / 2);
            reinterpret_cast<uint8_t *>(&places[level][t])[j] = static_cast<uint8_t>(quad);
            reinterpret_cast<uint32_t *>(&offsets[level][j / 4][t])[j % 4] =
                offset_pair(texture, level, pair);
            if (pair == 0) {
                mips[level] = chain.mips[level];
            }
        }
    }
};

struct alignas(16) texel_quads {
    uint32_t quads[WARP]; /* the fine grid's, and from FINE_PAIRS on the coarse grid's */
    uint32_t details[2];  /* the row of taps, and both fractions as float16 */
    int level;
};

/* `count` nibbles, at most 16, from `nibble` on. What follows them is arbitrary. */
__device__ __forceinline__ uint2 load_chunk(const void *codes, unsigned nibble, unsigned count) {
    const uint2 *words = static_cast<const uint2 *>(codes) + nibble / 16;
    const uint2 first = __ldg(words);
    const uint2 second = nibble % 16 + count > 16 ? __ldg(words + 1) : uint2{};
    const uint3 three =
        nibble % 16 < 8 ? uint3{first.x, first.y, second.x} : uint3{first.y, second.x, second.y};
    return {__funnelshift_r(three.x, three.y, 4 * nibble),
            __funnelshift_r(three.y, three.z, 4 * nibble)};
}

/* `ones` where Mask has a 1, and `zeros` elsewhere. */
template <uint32_t Mask> __device__ __forceinline__ uint32_t merge(uint32_t ones, uint32_t zeros) {
    uint32_t both;
    asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(both) : "r"(ones), "r"(zeros), "n"(Mask));
    return both;
}

/* From 16 narrow codes to the 4-bit ones that they stand for. */
__device__ __forceinline__ uint2 widen(uint32_t codes) {
    const auto spread = [](uint32_t bytes) {
        const uint32_t pairs = (bytes | bytes << 4) & 0x0f0f0f0f;
        return merge<0xcccccccc>(pairs << 2 | pairs << 4, 0x22222222);
    };
    return {spread(__byte_perm(codes, 0, 0x4140)), spread(__byte_perm(codes, 0, 0x4342))};
}

/* From eight codes of each corner. In a quad, each half has one feature's four corners, and the
   whole is rotated left by two bits, to where code_values wants it. */
__device__ __forceinline__ uint4 quads_of(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    constexpr auto nibbles = merge<0x0f0f0f0f>;
    const uint32_t even[] = {nibbles(a, b << 4), nibbles(c, d << 4)};
    const uint32_t odd[] = {nibbles(a >> 4, b), nibbles(c >> 4, d)};
    uint32_t quads[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const unsigned bytes = i < 2 ? 0x5140 : 0x7362;
        const uint32_t quad =
            __byte_perm(__byte_perm(even[0], even[1], bytes), __byte_perm(odd[0], odd[1], bytes),
                        i % 2 ? 0x7632 : 0x5410);
        quads[i] = __funnelshift_l(quad, quad, 2);
    }
    return {quads[0], quads[1], quads[2], quads[3]};
}

struct code_reader {
    using tables = code_tables;
    texel_quads texels[WARP_ROWS];

    /* `texel` is that of row `lane % 16`. With `OneLevel`, all lie on the same level. */
    template <bool OneLevel>
    __device__ __forceinline__ void read(hidden_fragment &inputs, const tables &known,
                                         const lk_texture &texture, lk_texel texel) {
        fetch<OneLevel>(OneLevel ? texture.chain.mips : known.mips, texture, texel);
        __syncwarp();
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            const texel_quads &own = texels[lane_index() / 4 + 8 * lower];
            interpolate_row(inputs, known, own, OneLevel ? texel.level : own.level, lower);
        }
        __syncwarp();
    }

  private:
    template <bool OneLevel>
    __device__ __forceinline__ void fetch(const lk_mip *mips, const lk_texture &texture,
                                          lk_texel texel) {
        const int coarse = lane_index() / WARP_ROWS;
        texel_quads &own = texels[lane_index() % WARP_ROWS];
        const lk_stencil stencil = lk_stencil_of(mips, texel, coarse);
        const lk_grid grid = mips[texel.level].grids[coarse];
        own.details[coarse] = coarse ? lk_pack_halves(stencil.right, stencil.down) : stencil.tap;
        if (!OneLevel && !coarse) {
            own.level = texel.level;
        }
        auto *quads = reinterpret_cast<uint4 *>(&own.quads[coarse * FINE_PAIRS]);
        int first = 0;
#pragma unroll 1
        do {
            const bool narrow = grid.bits == LK_NARROW_BITS;
            const unsigned nibbles = lk_min(grid.features - first, CHUNK_FEATURES) >> int{narrow};
            uint2 codes[LK_CORNERS];
#pragma unroll
            for (int c = 0; c < LK_CORNERS; c++) {
                codes[c] = load_chunk(texture.latents,
                                      lk_pair_nibble(grid, stencil.corners[c] + first), nibbles);
            }
            if (narrow) {
#pragma unroll
                for (uint2 &each : codes) {
                    each = widen(each.x);
                }
            }
            *quads++ = quads_of(codes[0].x, codes[1].x, codes[2].x, codes[3].x);
            *quads++ = quads_of(codes[0].y, codes[1].y, codes[2].y, codes[3].y);
            first += CHUNK_FEATURES;
        } while (first < grid.features);
    }

    __device__ __forceinline__ static void interpolate_row(hidden_fragment &inputs,
                                                           const tables &known,
                                                           const texel_quads &own, int level,
                                                           int lower) {
        const int g = lane_index() / 4, t = lane_index() % 4;
        const uint2 details = *reinterpret_cast<const uint2 *>(own.details);
        const uint2 places = known.places[level][t];
        uint4 offsets[2] = {};
        if (level > 0) {
            offsets[0] = known.offsets[level][0][t];
            offsets[1] = known.offsets[level][1][t];
        }
        const uint32_t address = shared_address(own.quads);
#pragma unroll
        for (int j = 0; j < LANE_PAIRS; j++) {
            const uint32_t at = __dp4a(j < 4 ? places.x : places.y, 4u << j % 4 * 8, address);
            const uint32_t near = *static_cast<const uint32_t *>(__cvta_shared_to_generic(at));
            const uint32_t far = __funnelshift_r(near, near, 8);
            const half2 nodes[] = {code_values<2>(near), code_values<6>(near), code_values<2>(far),
                                   code_values<6>(far)};
            const half2 offset = as_half2(reinterpret_cast<const uint32_t *>(offsets)[j]);
            inputs[2 * j + lower] = as_bits(
                j < LANE_FINE ? fine_input(nodes, known.taps[details.x][j][g % 2][t], offset)
                              : coarse_input(nodes, as_half2(details.y), offset));
        }
    }
};

} // namespace lk::textures

#endif
