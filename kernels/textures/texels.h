/* Which texels a sample, a region or a training block stands for, and the nodes that each reads.
   For both devices. */
#ifndef LK_TEXTURES_TEXELS_H
#define LK_TEXTURES_TEXELS_H

#include "textures/stages.h"

typedef struct {
    int level, x, y;
} lk_texel;

/* What a texel reads of one of its two grids. */
typedef struct {
    int corners[LK_CORNERS]; /* each node's first latent */
    int tap;                 /* for the fine grid */
    float right, down;       /* for the coarse grid: fractions of the cell */
} lk_stencil;

LK_INLINE lk_stencil lk_stencil_of(const lk_mip *mips, lk_texel texel, int coarse) {
    const lk_mip *mip = &mips[texel.level];
    const lk_grid grid = mip->grids[coarse];
    const int bits = mip->cell_bits + coarse, last = (1 << bits) - 1;
    const float step = lk_bits_float((uint32_t)(127 - bits) << 23);
    lk_stencil stencil;
    LK_UNROLL
    for (int c = 0; c < LK_CORNERS; c++) {
        stencil.corners[c] =
            lk_node_index(grid, (texel.x >> bits) + c % 2, (texel.y >> bits) + c / 2);
    }
    stencil.tap = mip->first_tap + ((texel.y & last) << bits) + (texel.x & last);
    stencil.right = ((float)(texel.x & last) + 0.5f) * step;
    stencil.down = ((float)(texel.y & last) + 0.5f) * step;
    return stencil;
}

/* A sample's place, brought into range. */
typedef struct {
    float u, v, lod;
    bool moves[3]; /* whether each follows its input, and so has a gradient */
} lk_place;

LK_INLINE float lk_address(float coordinate, bool wrap) {
    const float finite = lk_is_finite(coordinate) ? coordinate : 0.0f;
    return wrap ? finite - floorf(finite) : lk_clamp(finite, 0.0f, 1.0f);
}

LK_INLINE lk_place lk_place_of(const lk_samples *samples, int levels, int index) {
    const float u = samples->uv[2 * (int64_t)index], v = samples->uv[2 * (int64_t)index + 1];
    const float lod = samples->lods ? samples->lods[index] : samples->lod;
    lk_place place;
    place.u = lk_address(u, samples->wrap);
    place.v = lk_address(v, samples->wrap);
    place.lod = lk_clamp(lod, 0.0f, (float)(levels - 1));
    place.moves[0] = samples->wrap ? lk_is_finite(u) : place.u == u;
    place.moves[1] = samples->wrap ? lk_is_finite(v) : place.v == v;
    place.moves[2] = place.lod == lod && lod < (float)(levels - 1);
    return place;
}

/* `index` is at most one texel outside. */
LK_INLINE int lk_texel_index(int index, int size, bool wrap) {
    return index < 0 ? (wrap ? size - 1 : 0) : index >= size ? (wrap ? 0 : size - 1) : index;
}

/* How many texels make a sample. */
LK_INLINE int lk_term_count(lk_filter filter, int levels) {
    return filter < LK_BILINEAR ? 1 : filter == LK_TRILINEAR && levels > 1 ? 8 : 4;
}

typedef struct {
    lk_texel texel;
    float weight;
    float slopes[3]; /* of the weight, along u, v and the level of detail */
} lk_term;

/* Term `number` of sample `index`. */
LK_INLINE lk_term lk_term_of(const lk_samples *samples, const lk_mip *mips, int levels,
                             lk_place place, int index, int number) {
    const lk_filter filter = samples->filter;
    const bool stochastic = filter == LK_STOCHASTIC;
    float draws[3] = {0.0f, 0.0f, 0.0f}, deeper, right, down;
    LK_UNROLL
    for (int i = 0; i < 3; i++) {
        draws[i] = stochastic ? lk_random_uniform(lk_mix(samples->key + i), (uint32_t)index) : 0.0f;
    }
    const int upper = lk_floor(place.lod, &deeper);
    const int next = filter == LK_TRILINEAR ? number / 4
                     : stochastic           ? draws[2] < deeper
                                            : deeper >= 0.5f;
    const int level = lk_min(upper + next, levels - 1);
    const int width = mips[level].width, height = mips[level].height;
    const float centre = filter == LK_NEAREST ? 0.0f : 0.5f;
    const int x = lk_floor(place.u * (float)width - centre, &right);
    const int y = lk_floor(place.v * (float)height - centre, &down);
    const int dx = stochastic ? draws[0] < right : number % 2;
    const int dy = stochastic ? draws[1] < down : number / 2 % 2;
    /* A tiny negative coordinate wraps to 1 by rounding, and still means the last texel. */
    const bool wrap = samples->wrap && filter != LK_NEAREST;
    lk_term term = {
        {level, lk_texel_index(x + dx, width, wrap), lk_texel_index(y + dy, height, wrap)},
        1.0f,
        {0.0f, 0.0f, 0.0f}};
    if (filter >= LK_BILINEAR) {
        const float along_x = dx ? right : 1.0f - right, along_y = dy ? down : 1.0f - down;
        const bool blends = filter == LK_TRILINEAR;
        const float share = !blends ? 1.0f : next ? deeper : 1.0f - deeper;
        term.weight = along_x * along_y * share;
        term.slopes[0] = place.moves[0] ? (float)(dx ? width : -width) * along_y * share : 0.0f;
        term.slopes[1] = place.moves[1] ? (float)(dy ? height : -height) * along_x * share : 0.0f;
        term.slopes[2] = blends && place.moves[2] ? (next ? along_x : -along_x) * along_y : 0.0f;
    }
    return term;
}

LK_INLINE lk_texel lk_region_texel(lk_region region, int index) {
    const lk_texel texel = {region.level, region.x + index % region.width,
                            region.y + index / region.width};
    return texel;
}

/* Where a gathered texel or sample goes in the output. */
LK_INLINE int64_t lk_gathered_offset(const lk_gather_args *args, int index) {
    const int width = args->region.width, channels = args->texture.channels;
    return args->samples.uv ? (int64_t)index * channels
                            : index / width * args->out.row_stride + index % width * channels;
}

enum { LK_BLOCK = 4, LK_BLOCK_TEXELS = LK_BLOCK * LK_BLOCK };

LK_INLINE int lk_block_count(const lk_mip *mip) {
    return lk_ceil_div(mip->width, LK_BLOCK) * lk_ceil_div(mip->height, LK_BLOCK);
}

/* The first texel of block `index` of the batch. */
LK_INLINE lk_texel lk_block_of(const lk_scatter_args *args, int index) {
    const lk_mip *mips = args->texture.chain.mips;
    int block = lk_batch_tile(args->batch, index), level = args->first_level;
    while (block >= lk_block_count(&mips[level])) {
        block -= lk_block_count(&mips[level++]);
    }
    const int columns = lk_ceil_div(mips[level].width, LK_BLOCK);
    const lk_texel texel = {level, block % columns * LK_BLOCK, block / columns * LK_BLOCK};
    return texel;
}

/* Texel `position` of a block, row by row. */
LK_INLINE lk_texel lk_block_texel(lk_texel block, int position) {
    const lk_texel texel = {block.level, block.x + position % LK_BLOCK,
                            block.y + position / LK_BLOCK};
    return texel;
}

/* The position that a walk in Z order visits at `turn`, and the other way round. It finishes one
   cell before it enters the next, so their nodes' gradients can be summed on the way. */
LK_INLINE int lk_z_order(int turn) {
    return (turn & 9) | (turn & 2) << 1 | (turn & 4) >> 1;
}

LK_INLINE lk_image lk_level_source(const lk_scatter_args *args, int level) {
    const lk_mip *mip = &args->texture.chain.mips[level];
    const int64_t channels = args->texture.channels;
    lk_image image = args->image;
    if (level > 0) {
        image.data =
            (char *)args->mips + mip->first_texel * channels * lk_sample_bytes(image.dtype);
        image.row_stride = mip->width * channels;
        image.texel_stride = channels;
        image.channel_stride = 1;
    }
    return image;
}

#endif
