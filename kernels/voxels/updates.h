/* Total variation and RMSProp. */
#ifndef LK_VOXELS_UPDATES_H
#define LK_VOXELS_UPDATES_H

#include "voxels/sampling.h"

#define LK_VARIATION_EPSILON 1e-9f

/* The row of the voxel that is `move` away from another, or -1, also outside the grid. */
LK_INLINE int lk_row_beside(const lk_grid *grid, const int voxel[3], const int move[3]) {
    bool inside = true;
    for (int a = 0; a < 3; a++) {
        inside &= (unsigned)(voxel[a] + move[a]) < (unsigned)grid->shape.side[a];
    }
    return inside ? lk_row_at(grid, lk_offset(grid->shape, voxel[0] + move[0], voxel[1] + move[1],
                                              voxel[2] + move[2]))
                  : -1;
}

/* One term of the total variation: the next voxel's row along each axis, then a voxel's own. */
typedef struct {
    int rows[4];
} lk_stencil;

/* Around the voxel before `voxel` along the axis `back`, or around itself if that is 3. */
LK_INLINE lk_stencil lk_stencil_at(const lk_grid *grid, const int voxel[3], int back) {
    lk_stencil stencil;
    LK_UNROLL
    for (int i = 0; i < 4; i++) {
        const int move[3] = {(i == 0) - (back == 0), (i == 1) - (back == 1),
                             (i == 2) - (back == 2)};
        stencil.rows[i] = lk_row_beside(grid, voxel, move);
    }
    return stencil;
}

/* The term's gradient for each of its rows, with a weight for each axis. */
LK_INLINE void lk_variation(const lk_grid *grid, const lk_stencil *stencil, int column,
                            const float weights[3], float epsilon, float gradient[4]) {
    const float own = lk_value(grid, stencil->rows[3], column);
    float squares = epsilon;
    LK_UNROLL
    for (int a = 0; a < 3; a++) {
        const bool absent = stencil->rows[a] < 0 && column < 3 * grid->basis;
        gradient[a] = absent ? 0.0f : lk_value(grid, stencil->rows[a], column) - own;
        squares = lk_fma(gradient[a], gradient[a], squares);
    }
    const float inverse = lk_inverse_sqrt(squares);
    gradient[3] = 0.0f;
    LK_UNROLL
    for (int a = 0; a < 3; a++) {
        gradient[a] *= weights[a] * inverse;
        gradient[3] -= gradient[a];
    }
}

LK_INLINE void lk_variation_item(const lk_variation_args *args, int index, lk_share share) {
    const lk_grid *grid = &args->grid;
    const int64_t cell = args->wide_cells ? ((const int64_t *)args->cells)[index]
                                          : ((const int32_t *)args->cells)[index];
    if (cell < 0 || cell >= lk_volume(grid->shape)) {
        return;
    }
    int voxel[3];
    lk_coordinates(grid->shape, (int)cell, voxel);
    const lk_stencil stencil = lk_stencil_at(grid, voxel, 3);
    if ((stencil.rows[0] & stencil.rows[1] & stencil.rows[2] & stencil.rows[3]) < 0) {
        return;
    }
    const int width = 3 * grid->basis;
    const int first = lk_begin_column(args->to_grid, width) + share.first;
    const int end = lk_end_column(args->to_grid, width);
    const float mean = 1.0f / (256.0f * (float)args->items.count);
    float gradients[LK_MAX_WIDTH + 1][4];
    for (int column = first; column < end; column += share.stride) {
        const float weight = mean * (column == width ? args->density_weight : args->sh_weight);
        const int *side = grid->shape.side;
        const float weights[3] = {weight * side[0], weight * side[1], weight * side[2]};
        lk_variation(grid, &stencil, column, weights, LK_VARIATION_EPSILON,
                     gradients[column / share.stride]);
    }
    LK_UNROLL
    for (int i = 0; i < 4; i++) {
        const int row = stencil.rows[i];
        if (row < 0) {
            continue;
        }
        lk_lock_row(share.locks, row);
        for (int column = first; column < end; column += share.stride) {
            const float gradient = gradients[column / share.stride][i];
            lk_add_in_row(lk_column(args->to_grid, width, row, column), gradient);
            if (gradient != 0.0f && args->touched) {
                args->touched[row] = 1;
            }
        }
        lk_unlock_row(share.locks, row);
    }
}

/* Folds a square into its running mean, and returns what a gradient is multiplied by. */
LK_INLINE float lk_rmsprop_scale(float *moment, float square, float decay, float epsilon) {
    *moment = *moment == 0.0f ? square : lk_fma(decay, *moment - square, square);
    return lk_inverse(lk_sqrt(*moment) + epsilon);
}

LK_INLINE void lk_rmsprop_item(const lk_rmsprop_args *args, int row, lk_share share) {
    for (int column = share.first; args->touched[row] && column < args->width;
         column += share.stride) {
        const int64_t at = (int64_t)row * args->width + column;
        const float gradient = args->gradient[at];
        args->values[at] -=
            args->rate * gradient *
            lk_rmsprop_scale(&args->moments[at], gradient * gradient, args->decay, args->epsilon);
        args->gradient[at] = 0.0f;
    }
}

#endif
