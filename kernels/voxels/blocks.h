/* Volumes as blocks of 4x4x4 bits, and what follows from them: skip codes and a ray's occupancy.

   An item is a block or, when skip codes are written, one of its four slabs along x, so that the
   writes move through memory in order. Neighbouring GPU threads take neighbours along z, so a warp
   moves 512 contiguous bytes with each vector. Links are read once; a line with none is then
   written without being read again. Bytes bound all of it. */
#ifndef LK_VOXELS_BLOCKS_H
#define LK_VOXELS_BLOCKS_H

#include "voxels/math.h"

enum { LK_BLOCK_LEVEL = 2, LK_LEVELS = 15 };

typedef struct {
    lk_items items;
    lk_grid grid;   /* rows is only read with both links and values.density */
    uint64_t *bits; /* [blocks]: bit 16x + 4y + z. Past the edge, the last voxel repeats */
    int top;        /* the pyramid's highest level; 0 for no pyramid */
    uint8_t *filled[LK_LEVELS]; /* for each level above the blocks', starting as zeros */
    int32_t *codes;
} lk_blocks_args;

LK_DECLARE_KERNEL(lk_voxel_bits, lk_blocks_args);
LK_DECLARE_KERNEL(lk_voxel_skip_codes, lk_blocks_args);
LK_DECLARE_KERNEL(lk_voxel_cell_bits, lk_blocks_args);

typedef struct __attribute__((aligned(16), may_alias)) {
    int32_t word[4];
} lk_quad;

LK_INLINE bool lk_is_quads(lk_shape shape, const void *volume) {
    return shape.side[2] % 4 == 0 && (uintptr_t)volume % sizeof(lk_quad) == 0;
}

/* The offset of one of a block's 16 lines along z. */
LK_INLINE int lk_line_offset(lk_shape shape, const int block[3], int line) {
    return lk_offset(shape, lk_min(4 * block[0] + line / 4, shape.side[0] - 1),
                     lk_min(4 * block[1] + line % 4, shape.side[1] - 1), 4 * block[2]);
}

LK_INLINE uint8_t *lk_filled_flag(const lk_blocks_args *args, const int block[3], int level) {
    const int up = level - LK_BLOCK_LEVEL;
    return args->filled[level] + lk_offset(lk_coarser(args->grid.shape, level), block[0] >> up,
                                           block[1] >> up, block[2] >> up);
}

/* Which words of a block are at least `least`. */
LK_INLINE uint64_t lk_words_from(lk_shape shape, const int32_t *words, const int block[3],
                                 int32_t least, bool quads) {
    const int last = shape.side[2] - 1 - 4 * block[2];
    uint64_t bits = 0;
    LK_UNROLL
    for (int line = 0; line < 16; line++) {
        const int32_t *start = words + lk_line_offset(shape, block, line);
        lk_quad quad;
        if (quads) {
            quad = *(const lk_quad *)start;
        }
        LK_UNROLL
        for (int z = 0; z < 4; z++) {
            const int32_t word = quads ? quad.word[z] : start[lk_min(z, last)];
            bits |= (uint64_t)(word >= least) << (4 * line + z);
        }
    }
    return bits;
}

LK_INLINE uint64_t lk_keep_positive(const lk_grid *grid, const int block[3], uint64_t bits) {
    const int last = grid->shape.side[2] - 1 - 4 * block[2];
    uint64_t positive = 0;
    for (int line = 0; line < 16; line++) {
        if (bits >> 4 * line & 15) {
            const int start = lk_line_offset(grid->shape, block, line);
            LK_UNROLL
            for (int z = 0; z < 4; z++) {
                const int row = lk_row_at(grid, start + lk_min(z, last));
                positive |= (uint64_t)(row >= 0 && grid->values.density[row] > 0) << (4 * line + z);
            }
        }
    }
    return positive;
}

LK_INLINE void lk_bits_item(const lk_blocks_args *args, int index, lk_share share) {
    (void)share;
    const lk_grid *grid = &args->grid;
    int block[3];
    lk_coordinates(lk_coarser(grid->shape, LK_BLOCK_LEVEL), index, block);
    /* A positive float's bits are a positive integer. */
    const int32_t *words = grid->links ? grid->links : (const int32_t *)grid->values.density;
    const int32_t least = grid->links ? 0 : 1;
    uint64_t bits = lk_is_quads(grid->shape, words)
                        ? lk_words_from(grid->shape, words, block, least, true)
                        : lk_words_from(grid->shape, words, block, least, false);
    if (bits && grid->links && grid->values.density) {
        bits = lk_keep_positive(grid, block, bits);
    }
    args->bits[index] = bits;
    /* Whoever sets a flag goes on to those above it. */
    for (int level = LK_BLOCK_LEVEL + 1; bits && level <= args->top; level++) {
        uint8_t *flag = lk_filled_flag(args, block, level);
        if (*flag) {
            break;
        }
        *flag = 1;
    }
}

/* The items of lk_voxel_skip_codes. */
LK_INLINE lk_shape lk_slabs_of(lk_shape shape) {
    lk_shape slabs = lk_coarser(shape, LK_BLOCK_LEVEL);
    slabs.side[0] = shape.side[0];
    return slabs;
}

/* The code of a block's voxels whose 2x2x2 block is empty. */
LK_INLINE int32_t lk_clear_code(const lk_blocks_args *args, const int block[3], uint64_t bits) {
    int level = bits ? 1 : LK_BLOCK_LEVEL;
    while (!bits && level < args->top && !*lk_filled_flag(args, block, level + 1)) {
        level++;
    }
    return -1 - lk_min(level, args->top);
}

LK_INLINE void lk_skip_codes_item(const lk_blocks_args *args, int index, lk_share share) {
    (void)share;
    const lk_shape shape = args->grid.shape;
    const int32_t *links = args->grid.links;
    int block[3];
    lk_coordinates(lk_slabs_of(shape), index, block);
    const int x = block[0], slab = x % 4;
    block[0] /= 4;
    const int at = lk_offset(lk_coarser(shape, LK_BLOCK_LEVEL), block[0], block[1], block[2]);
    const uint64_t bits = args->bits[at];
    const unsigned linked = (uint16_t)(bits >> 16 * slab);
    const unsigned paired = linked | (uint16_t)(bits >> 16 * (slab ^ 1));
    /* In place, a line of links is left alone only if all its 32-byte sector is, as writing part of
       a sector costs a GPU more than writing it whole. */
    const bool in_sectors = args->codes == links && shape.side[2] % 8 == 0;
    const unsigned settled = in_sectors && linked ? linked & args->bits[at ^ 1] >> 16 * slab : 0;
    const int32_t code = lk_clear_code(args, block, bits);

    const int start = lk_offset(shape, x, 4 * block[1], 4 * block[2]), pitch = shape.side[2];
    const int lines = lk_min(4, shape.side[1] - 4 * block[1]);
    const int length = lk_min(4, shape.side[2] - 4 * block[2]);
    const bool quads = lk_is_quads(shape, args->codes) && lk_is_quads(shape, links);
    lk_quad kept[4] = {0};
    LK_UNROLL
    for (int y = 0; y < 4; y++) {
        if (quads && y < lines && linked >> 4 * y & 15 && ~settled >> 4 * y & 15) {
            kept[y] = *(const lk_quad *)(links + start + y * pitch);
        }
    }
    LK_UNROLL
    for (int y = 0; y < 4; y++) {
        if (y >= lines || !(~settled >> 4 * y & 15)) {
            continue;
        }
        const int first = start + y * pitch;
        lk_quad quad;
        LK_UNROLL
        for (int z = 0; z < 4; z++) {
            const bool crowded = paired >> (4 * (y & 2) + (z & 2)) & 0x33; /* its 2x2x2 block */
            quad.word[z] = linked >> (4 * y + z) & 1 ? kept[y].word[z] : crowded ? -1 : code;
        }
        if (quads) {
            *(lk_quad *)(args->codes + first) = quad;
            continue;
        }
        LK_UNROLL
        for (int z = 0; z < 4; z++) {
            if (z < length) {
                args->codes[first + z] =
                    linked >> (4 * y + z) & 1 ? links[first + z] : quad.word[z];
            }
        }
    }
}

/* Each bit, or the one after it along an axis, which for the last layer lies in `next`. */
LK_INLINE uint64_t lk_or_following(uint64_t bits, uint64_t next, int axis) {
    const int stride = 16 >> 2 * axis;
    const uint64_t first_layer = axis == 0   ? 0xffffu
                                 : axis == 1 ? 0x000f000f000f000fu
                                             : 0x1111111111111111u;
    return bits | (bits & ~first_layer) >> stride | (next & first_layer) << 3 * stride;
}

LK_INLINE void lk_cell_bits_item(const lk_blocks_args *args, int index, lk_share share) {
    (void)share;
    const lk_shape blocks = lk_coarser(args->grid.shape, LK_BLOCK_LEVEL);
    int block[3];
    lk_coordinates(blocks, index, block);
    uint64_t bits[8];
    LK_UNROLL
    for (int i = 0; i < 8; i++) {
        const int x = block[0] + (i & 1), y = block[1] + (i >> 1 & 1), z = block[2] + (i >> 2);
        const bool inside = x < blocks.side[0] && y < blocks.side[1] && z < blocks.side[2];
        bits[i] = inside ? args->bits[lk_offset(blocks, x, y, z)] : 0;
    }
    LK_UNROLL
    for (int axis = 0; axis < 3; axis++) {
        LK_UNROLL
        for (int i = 0; i < 4 >> axis; i++) {
            bits[i] = lk_or_following(bits[2 * i], bits[2 * i + 1], axis);
        }
    }
    args->grid.occupancy.cells[index] = bits[0];
    args->grid.occupancy.distance[index] = bits[0] ? 0 : -1;
}

#endif
