/* Where each level of a texture finds its grids and taps. */
#include "textures/textures.h"

/* Appends a grid to the latents. False if it cannot exist. */
static bool add_grid(lk_chain *chain, lk_mip *mip, int coarse, int features, int bits) {
    const int cell = 1 << (mip->cell_bits + coarse);
    const lk_grid grid = {.first = chain->latents,
                          .columns = lk_ceil_div(mip->width, cell),
                          .rows = lk_ceil_div(mip->height, cell),
                          .features = features,
                          .bits = bits,
                          .saved = chain->latents - 2 * chain->code_bytes};
    const int64_t count = (int64_t)grid.columns * grid.rows * features, end = grid.first + count;
    mip->grids[coarse] = grid;
    chain->latents = (int)end;
    chain->narrow = bits == LK_NARROW_BITS ? (int)count : chain->narrow;
    chain->code_bytes = (int)(chain->code_bytes + (count * bits + 7) / 8);
    return features >= 2 && features % 2 == 0 &&
           features <= (coarse ? LK_COARSE_INPUTS : LK_FINE_INPUTS) && end <= LK_MAX_LATENTS;
}

static bool has_levels_and_taps(const lk_texture_shape *shape) {
    if (shape->levels == 1) {
        return shape->tap_rows == shape->cell * shape->cell;
    }
    const int shared = LK_LATER_TAP_ROWS + (shape->cell == 4 ? LK_CELL_TEXELS : 0);
    return shape->levels > 1 && shape->levels <= LK_MAX_LEVELS &&
           lk_max(shape->width, shape->height) >> (shape->levels - 1) == 1 &&
           (shape->tap_rows == shared || shape->tap_rows == shared + LK_LATER_TAP_ROWS);
}

bool lk_texture_chain(const lk_texture_shape *shape, lk_chain *chain) {
    if (lk_min(shape->width, shape->height) < 1 ||
        lk_max(shape->width, shape->height) > LK_TEXTURE_MAX_SIZE ||
        (shape->cell != 2 && shape->cell != 4) ||
        (shape->bits != LK_NARROW_BITS && shape->bits != LK_CODE_BITS) ||
        !has_levels_and_taps(shape)) {
        return false;
    }
    *chain = (lk_chain){.levels = shape->levels, .tap_rows = shape->tap_rows};
    int pairs = 0;
    lk_mip mip = {0};
    for (int level = 0; level < shape->levels; level++) {
        mip.width = lk_max(shape->width >> level, 1);
        mip.height = lk_max(shape->height >> level, 1);
        mip.first_texel = chain->mip_texels;
        chain->mip_texels += level > 0 ? mip.width * mip.height : 0;
        if (mip.cell_bits > 0) {
            mip.first_tap += 1 << 2 * mip.cell_bits;
            mip.cell_bits--;
        } else {
            mip.cell_bits = level == 0 && shape->cell == 4 ? 2 : 1;
            mip.first_tap = level == 0 ? 0 : shape->tap_rows - LK_LATER_TAP_ROWS;
            const int bits = level == 0 ? shape->bits : LK_CODE_BITS;
            if (pairs == shape->pairs ||
                !add_grid(chain, &mip, 0, shape->features[2 * pairs], bits) ||
                !add_grid(chain, &mip, 1, shape->features[2 * pairs + 1], LK_CODE_BITS)) {
                return false;
            }
            pairs++;
        }
        chain->mips[level] = mip;
    }
    return pairs == shape->pairs;
}
