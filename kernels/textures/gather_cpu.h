/* The network's inputs for texels that lie anywhere, on the CPU. */
#ifndef LK_TEXTURES_GATHER_CPU_H
#define LK_TEXTURES_GATHER_CPU_H

#include "textures/network_cpu.h"
#include "textures/texels.h"

enum { FINE_VECTORS = LK_FINE_INPUTS / LK_LANES, INPUT_VECTORS = LK_WIDTH / LK_LANES };

/* A texel's corners, with features repeated to one per input: the fine grid's, then the coarse. */
typedef struct {
    LK_ALIGNED float values[LK_CORNERS][LK_WIDTH];
} corner_nodes;

typedef struct {
    int level;
    lk_stencil stencils[2]; /* fine, coarse */
} texel_reads;

LK_INLINE texel_reads reads_of(const lk_texture *texture, lk_texel texel) {
    return (texel_reads){texel.level,
                         {lk_stencil_of(texture->chain.mips, texel, 0),
                          lk_stencil_of(texture->chain.mips, texel, 1)}};
}

LK_INLINE bool share_cell(const texel_reads *a, const texel_reads *b, int coarse) {
    return memcmp(a->stencils[coarse].corners, b->stencils[coarse].corners,
                  sizeof a->stencils[coarse].corners) == 0;
}

/* Features are repeated while they are still bytes, so that whole vectors can be unpacked. */
LK_INLINE void unpack_corners(corner_nodes *nodes, int first, int inputs, const uint8_t *latents,
                              const int *corners, lk_grid grid) {
    const int features = grid.features;
    uint32_t bytes[LK_FINE_INPUTS / 2]; /* one from each corner */
    uint32_t nibbles[LK_CORNERS];
    for (int c = 0; c < LK_CORNERS; c++) {
        nibbles[c] = lk_pair_nibble(grid, corners[c]);
    }
    for (int pair = 0; pair < features / 2; pair++) {
        bytes[pair] = 0;
        for (int c = 0; c < LK_CORNERS; c++) {
            const uint32_t byte = grid.bits == LK_CODE_BITS
                                      ? latents[nibbles[c] / 2 + pair]
                                      : lk_code_pair(latents, nibbles[c] + pair, LK_NARROW_BITS);
            bytes[pair] |= byte << 8 * c;
        }
    }
    uint32_t words[LK_FINE_INPUTS];
    for (int i = 0, pair = 0; i < inputs; i += 2) {
        // NOLINTNEXTLINE(clang-analyzer-core.uninitialized.Assign): there are at least 2 features
        words[i] = bytes[pair];
        words[i + 1] = bytes[pair] >> 4;
        pair = pair + 1 < features / 2 ? pair + 1 : 0;
    }
    for (int c = 0; c < LK_CORNERS; c++) {
#pragma GCC unroll 1
        for (int i = 0; i < inputs; i++) {
            nodes->values[c][first + i] = lk_latent_value((int)(words[i] >> 8 * c & 15));
        }
    }
}

/* `nodes` holds the corners of `held`, if that is not NULL, and keeps those that still serve. */
LK_INLINE void load_corners(corner_nodes *nodes, const lk_texture *texture,
                            const texel_reads *reads, const texel_reads *held) {
#pragma GCC unroll 2
    for (int coarse = 0; coarse < 2; coarse++) {
        if (held && share_cell(reads, held, coarse)) {
            continue;
        }
        const int inputs = coarse ? LK_COARSE_INPUTS : LK_FINE_INPUTS,
                  first = coarse * LK_FINE_INPUTS;
        const lk_grid grid = texture->chain.mips[reads->level].grids[coarse];
        const int *corners = reads->stencils[coarse].corners;
        if (texture->packed) {
            unpack_corners(nodes, first, inputs, texture->latents, corners, grid);
        }
        for (int c = 0; !texture->packed && c < LK_CORNERS; c++) {
            load_node(&nodes->values[c][first], inputs, texture, grid, corners[c]);
        }
    }
}

LK_INLINE float coarse_tap_of(const texel_reads *reads, int corner) {
    return lk_bilinear_weight(reads->stencils[1].right, reads->stencils[1].down, corner);
}

/* In the order of `interpolate`, so that a texel gets the same bits either way. */
LK_INLINE void interpolate_texel(float *restrict inputs, const lk_texture *texture,
                                 const texel_reads *reads, const corner_nodes *nodes) {
    lk_vector sums[INPUT_VECTORS] = {0};
    if (reads->level > 0) {
        memcpy(sums, &texture->offsets[(reads->level - 1) * LK_WIDTH], sizeof sums);
    }
#pragma GCC unroll 4
    for (int c = 0; c < LK_CORNERS; c++) {
        const lk_vector *node = (const lk_vector *)nodes->values[c];
        const lk_vector *taps =
            (const lk_vector *)&texture
                ->taps[reads->stencils[0].tap * LK_TAP_ROW + c * LK_FINE_INPUTS];
        for (int v = 0; v < FINE_VECTORS; v++) {
            sums[v] += taps[v] * node[v];
        }
        for (int v = FINE_VECTORS; v < INPUT_VECTORS; v++) {
            sums[v] += coarse_tap_of(reads, c) * node[v];
        }
    }
    memcpy(inputs, sums, sizeof sums);
}

/* A tile's inputs, [TILE_TEXELS, LK_WIDTH]. Neighbours in `reads` often share nodes. */
LK_INLINE void gather_inputs(float *inputs, const lk_texture *texture, const texel_reads *reads) {
    corner_nodes nodes;
    for (int row = 0; row < TILE_TEXELS; row++) {
        load_corners(&nodes, texture, &reads[row], row > 0 ? &reads[row - 1] : NULL);
        interpolate_texel(&inputs[row * LK_WIDTH], texture, &reads[row], &nodes);
    }
}

/* Term `number` of the samples from `first` on. Rows past the last sample repeat it. */
LK_INLINE void find_terms(lk_term *terms, texel_reads *reads, const lk_texture *texture,
                          const lk_samples *samples, int first, int number) {
    const lk_chain *chain = &texture->chain;
    for (int row = 0; row < TILE_TEXELS; row++) {
        const int index = lk_min(first + row, samples->count - 1);
        terms[row] = lk_term_of(samples, chain->mips, chain->levels,
                                lk_place_of(samples, chain->levels, index), index, number);
        reads[row] = reads_of(texture, terms[row].texel);
    }
}

#endif
