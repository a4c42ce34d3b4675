/* Sampling grids and cubemaps. An item is a point or a direction. */
#ifndef LK_VOXELS_SAMPLING_H
#define LK_VOXELS_SAMPLING_H

#include "core/atomic.h"
#include "voxels/frustum.h"
#include "voxels/math.h"

LK_INLINE lk_cell lk_locate_item(const lk_sample_args *args, int index, int rows[8]) {
    int voxel[3] = {0};
    if (!args->points) {
        lk_coordinates(args->lattice, args->voxels ? args->voxels[index] : index, voxel);
    }
    float position[3];
    for (int a = 0; a < 3; a++) {
        position[a] = args->points ? args->points[(int64_t)3 * index + a] : (float)voxel[a];
    }
    if (lk_faces_forward(&args->grid)) {
        float placed[3];
        lk_place_point(&args->grid.frustum.frame, position, placed);
        lk_project(&args->grid.frustum, placed, position);
    }
    for (int a = 0; a < 3; a++) {
        position[a] = lk_to_grid(&args->grid, a, position[a]);
    }
    const lk_cell cell = lk_cell_at(args->grid.shape, position);
    LK_UNROLL
    for (int corner = 0; corner < 8; corner++) {
        rows[corner] = lk_row_at(&args->grid, lk_corner_offset(args->grid.shape, &cell, corner));
    }
    return cell;
}

LK_INLINE float lk_value(const lk_grid *grid, int row, int column) {
    return row < 0 ? 0.0f : *lk_column(grid->values, 3 * grid->basis, row, column);
}

LK_INLINE void lk_corner_values(const lk_grid *grid, const int rows[8], int column,
                                float values[8]) {
    LK_UNROLL
    for (int corner = 0; corner < 8; corner++) {
        values[corner] = lk_value(grid, rows[corner], column);
    }
}

LK_INLINE void lk_sample_item(const lk_sample_args *args, int index, lk_share share) {
    const int width = 3 * args->grid.basis;
    int rows[8];
    const lk_cell cell = lk_locate_item(args, index, rows);
    for (int column = lk_begin_column(args->samples, width) + share.first;
         column < lk_end_column(args->samples, width); column += share.stride) {
        float values[8];
        lk_corner_values(&args->grid, rows, column, values);
        *lk_column(args->samples, width, index, column) = lk_interpolate(&cell, values);
    }
}

LK_INLINE void lk_sample_backward_item(const lk_sample_args *args, int index, lk_share share) {
    const lk_grid *grid = &args->grid;
    const int width = 3 * grid->basis;
    int rows[8];
    const lk_cell cell = lk_locate_item(args, index, rows);
    LK_UNROLL
    for (int corner = 0; corner < 8; corner++) {
        const int row = rows[corner];
        if (row < 0) {
            continue;
        }
        const float weight = lk_corner_weight(&cell, corner);
        lk_lock_row(share.locks, row);
        if (args->samples.sh && args->to_grid.sh) {
            const float *__restrict__ from = args->samples.sh + (int64_t)index * width;
            float *__restrict__ to = args->to_grid.sh + (int64_t)row * width;
            for (int column = share.first; column < width; column += share.stride) {
                lk_add_in_row(to + column, weight * from[column]);
            }
        }
        if (args->samples.density && args->to_grid.density && share.first == 0) {
            lk_add_in_row(args->to_grid.density + row, weight * args->samples.density[index]);
        }
        lk_unlock_row(share.locks, row);
    }
    if (args->to_points && share.first == 0) {
        float pulls[8] = {0}, values[8];
        for (int column = lk_begin_column(args->samples, width);
             column < lk_end_column(args->samples, width); column++) {
            lk_corner_values(grid, rows, column, values);
            LK_UNROLL
            for (int corner = 0; corner < 8; corner++) {
                pulls[corner] += values[corner] * *lk_column(args->samples, width, index, column);
            }
        }
        float *to = args->to_points + (int64_t)3 * index, slopes[3];
        LK_UNROLL
        for (int a = 0; a < 3; a++) {
            to[a] = slopes[a] = grid->scale[a] * lk_slope(grid->shape, &cell, pulls, a);
        }
        if (lk_faces_forward(grid)) {
            float placed[3], to_placed[3];
            lk_place_point(&grid->frustum.frame, args->points + (int64_t)3 * index, placed);
            lk_project_backward(&grid->frustum, placed, slopes, to_placed);
            lk_place_point_backward(&grid->frustum.frame, to_placed, to);
        }
    }
}

/* A face's u and v run along these axes. */
LK_INLINE int lk_u_axis(int major) {
    return major == 0 ? 1 : major == 1 ? 0 : 1;
}

LK_INLINE int lk_v_axis(int major) {
    return major == 2 ? 0 : 2;
}

/* The texel that a tap reads, which is on the next face if it falls over one edge. */
LK_INLINE int64_t lk_cubemap_texel(int side, int face, int u, int v) {
    const bool u_out = u < 0 || u >= side, v_out = v < 0 || v >= side;
    if (u_out != v_out) {
        const int major = face / 2, next = u_out ? lk_u_axis(major) : lk_v_axis(major);
        const int edge = face % 2 ? side - 1 : 0, kept = u_out ? v : u;
        face = 2 * next + ((u_out ? u : v) > 0);
        u = lk_u_axis(next) == major ? edge : kept;
        v = lk_v_axis(next) == major ? edge : kept;
    }
    u = lk_min(lk_max(u, 0), side - 1);
    v = lk_min(lk_max(v, 0), side - 1);
    return ((int64_t)face * side + u) * side + v;
}

LK_INLINE void lk_cubemap_item(const lk_cubemap_args *args, int index, lk_share share) {
    const float *direction = args->directions + (int64_t)3 * index;
    const float x = fabsf(direction[0]), y = fabsf(direction[1]), z = fabsf(direction[2]);
    const int major = x >= y && x >= z ? 0 : y >= z ? 1 : 2;
    const float largest = fabsf(direction[major]);
    const bool defined = lk_is_finite(x) && lk_is_finite(y) && lk_is_finite(z) && largest > 0.0f;
    int low[2];
    float fraction[2];
    LK_UNROLL
    for (int i = 0; i < 2; i++) {
        const float tangent = direction[i ? lk_v_axis(major) : lk_u_axis(major)] / largest;
        const float across = args->equiangular ? 1.27323954f * atanf(tangent) : tangent;
        /* One more than the texel coordinate, so that a cast rounds down. */
        const float raised = (lk_clamp(across, -1.0f, 1.0f) + 1.0f) * 0.5f * args->side + 0.5f;
        low[i] = (int)raised - 1;
        fraction[i] = raised - (float)(int)raised;
    }
    const float *taps[4];
    LK_UNROLL
    for (int tap = 0; tap < 4; tap++) {
        const int face = 2 * major + (direction[major] > 0.0f);
        taps[tap] =
            args->faces +
            args->channels * lk_cubemap_texel(args->side, face, low[0] + tap / 2, low[1] + tap % 2);
    }
    for (int c = share.first; c < args->channels; c += share.stride) {
        const float first = lk_fma(fraction[1], taps[1][c] - taps[0][c], taps[0][c]);
        const float second = lk_fma(fraction[1], taps[3][c] - taps[2][c], taps[2][c]);
        args->out[(int64_t)index * args->channels + c] =
            defined ? lk_fma(fraction[0], second - first, first) : 0.0f;
    }
}

#endif
