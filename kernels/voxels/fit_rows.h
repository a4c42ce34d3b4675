/* What a fitting step does for each row of the grid; fit.h has the method. */
#ifndef LK_VOXELS_FIT_ROWS_H
#define LK_VOXELS_FIT_ROWS_H

#include "voxels/fit.h"
#include "voxels/updates.h"

LK_INLINE float lk_packed_term(const lk_record *record, int term) {
    const uint32_t pair = record->packed[term / 2];
    return lk_bits_float(term % 2 ? pair & 0xffff0000u : pair << 16);
}

/* The whole gradient of the total variation for one row: from its own term, and from those of the
   three voxels before it. */
LK_INLINE void lk_smooth_item(const lk_voxel_step *step, int index, lk_share share) {
    const lk_grid *grid = &step->call.grid;
    int voxel[3];
    lk_coordinates(grid->shape, step->call.voxels[step->first_smoothed + index], voxel);
    lk_stencil stencils[4];
    LK_UNROLL
    for (int back = 0; back < 4; back++) {
        stencils[back] = lk_stencil_at(grid, voxel, back);
    }
    for (int column = share.first; column < LK_FIT_COLUMNS; column += share.stride) {
        const bool is_density = column == LK_MAX_WIDTH;
        const float epsilon = is_density ? step->call.density_smoothing : LK_VARIATION_EPSILON;
        const float weights[3] = {1.0f, 1.0f, 1.0f};
        float sum = 0.0f;
        LK_UNROLL
        for (int back = 0; back < 4; back++) {
            float gradient[4];
            lk_variation(grid, &stencils[back], column, weights, epsilon, gradient);
            sum += back == 3 || voxel[back % 3] > 0 ? gradient[back] : 0.0f;
        }
        step->variation[(int64_t)index * LK_FIT_COLUMNS + column] =
            sum * (is_density ? step->rates.density_variation : step->rates.color_variation);
    }
}

LK_INLINE bool lk_is_smoothed(const lk_voxel_step *step, int row) {
    return (unsigned)(row - step->first_smoothed) < (unsigned)step->items.count;
}

/* Sums a row's list, which starts at `next`, and its total variation. */
LK_INLINE void lk_gather_gradient(const lk_voxel_step *step, int row, int32_t next,
                                  float gradient[LK_FIT_COLUMNS]) {
    /* In fixed point. A colour's term is 32 bits and a harmonic 14, which leaves room for 2^17 of
       the largest products. */
    const float color_unit = 0x1p28f, harmonic_unit = 0x1p14f, density_unit = 0x1p42f;
    const float scale = 2.0f / 3.0f / (float)step->call.rays;
    const float voxels = step->call.grid.scale[0]; /* lengths in voxels fit any world's units */
    int64_t sums[LK_FIT_COLUMNS] = {0};
    lk_record ahead = step->records[lk_max(next, 1) - 1];
    while (next) {
        const lk_record record = ahead;
        const lk_ray_error ray = step->errors[record.ray];
        next = record.next;
        if (next) {
            ahead = step->records[next - 1];
        }
        float basis[LK_MAX_BASIS], thickness = record.share * ray.thickness;
        lk_harmonics(ray.direction, basis);
        LK_UNROLL
        for (int c = 0; c < 3; c++) {
            thickness += ray.error[c] * record.through[c];
            const float term = lk_clamp(ray.error[c] * lk_packed_term(&record, c), -7.0f, 7.0f);
            const int32_t whole = (int32_t)(term * color_unit);
            LK_UNROLL
            for (int k = 0; k < LK_MAX_BASIS; k++) {
                sums[c * LK_MAX_BASIS + k] += (int64_t)whole * lk_round(basis[k] * harmonic_unit);
            }
        }
        const float to_density = ray.length * thickness + lk_packed_term(&record, 3);
        sums[LK_MAX_WIDTH] += (int64_t)(lk_clamp(voxels * to_density, -7.0f, 7.0f) * density_unit);
    }
    LK_UNROLL
    for (int column = 0; column < LK_FIT_COLUMNS; column++) {
        gradient[column] = (float)sums[column] * (scale / density_unit); /* both units are 2^42 */
    }
    gradient[LK_MAX_WIDTH] /= voxels;
    if (lk_is_smoothed(step, row)) {
        const float *variation = (const float *)__builtin_assume_aligned(
            step->variation + (int64_t)(row - step->first_smoothed) * LK_FIT_COLUMNS, 16);
        LK_UNROLL
        for (int column = 0; column < LK_FIT_COLUMNS; column++) {
            gradient[column] += variation[column];
        }
    }
}

/* RMSProp. `sh` is the row's harmonics, wherever the caller holds them. */
LK_INLINE void lk_update_row(const lk_voxel_step *step, int row, bool shared,
                             const float gradient[LK_FIT_COLUMNS], float *sh) {
    const lk_voxel_fit_args *call = &step->call;
    const int count = shared ? LK_SHARED_MOMENTS : LK_FIT_COLUMNS;
    float *stored = (float *)__builtin_assume_aligned(call->moments + (int64_t)row * count, 16);
    float moments[LK_FIT_COLUMNS];
    LK_UNROLL
    for (int i = 0; i < count; i++) {
        moments[i] = stored[i];
    }
    const float to_density = gradient[LK_MAX_WIDTH];
    const float density = call->grid.values.density[row];
    const float depth = lk_clamp(fabsf(density) * lk_inverse(call->grid.scale[0]), 0.0f, 8.0f);
    call->grid.values.density[row] =
        density - step->rates.density_rate * lk_fma(call->growth, depth, 1.0f) * to_density *
                      lk_rmsprop_scale(&moments[0], to_density * to_density, call->decay,
                                       call->density_epsilon);
    LK_UNROLL
    for (int c = 0; c < 3; c++) {
        const float *to_sh = gradient + c * LK_MAX_BASIS;
        float scale = 0.0f, squares = 0.0f;
        if (shared) {
            LK_UNROLL
            for (int k = 0; k < LK_MAX_BASIS; k++) {
                squares = lk_fma(to_sh[k], to_sh[k], squares);
            }
            scale = lk_rmsprop_scale(&moments[1 + c], squares * (1.0f / LK_MAX_BASIS), call->decay,
                                     call->color_epsilon);
        }
        LK_UNROLL
        for (int k = 0; k < LK_MAX_BASIS; k++) {
            const int column = c * LK_MAX_BASIS + k, band = (k > 0) + (k > 3);
            if (!shared) {
                scale = lk_rmsprop_scale(&moments[1 + column], to_sh[k] * to_sh[k], call->decay,
                                         call->color_epsilon);
            }
            sh[column] -= step->rates.color_rate * (call->band_rates[band] * scale * to_sh[k] +
                                                    call->band_decay[band] * sh[column]);
        }
    }
    LK_UNROLL
    for (int i = 0; i < count; i++) {
        stored[i] = moments[i];
    }
}

#endif
