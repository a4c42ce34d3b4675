/* One thread following one ray, sample by sample: every ray on the CPU, and a camera's on the GPU.
 */
#ifndef LK_VOXELS_WALK_H
#define LK_VOXELS_WALK_H

#include "core/atomic.h"
#include "voxels/ray.h"

/* A voxel is a corner of about three samples in a row, so its colour is kept while it is one. */
typedef struct {
    int next;
    float basis[LK_MAX_BASIS];
    int rows[8];
    float density[8], color[3][8];
    unsigned uncolored; /* a bit for each corner */
    lk_cell cell;
    lk_sample sample;
    lk_sums sums;
} lk_walker;

LK_INLINE void lk_start_walk(lk_walker *walker, const lk_ray *ray) {
    memset(walker, 0, sizeof *walker);
    lk_harmonics(ray->direction, walker->basis);
    LK_UNROLL
    for (int corner = 0; corner < 8; corner++) {
        walker->rows[corner] = -1;
    }
    walker->sums = lk_no_sums();
}

LK_INLINE float lk_density_here(const lk_grid *grid, lk_walker *walker) {
    LK_UNROLL
    for (int corner = 0; corner < 8; corner++) {
        const int row = lk_row_at(grid, lk_corner_offset(grid->shape, &walker->cell, corner));
        if (row != walker->rows[corner]) {
            walker->rows[corner] = row;
            walker->density[corner] = row < 0 ? 0.0f : grid->values.density[row];
            walker->uncolored |= 1u << corner;
        }
    }
    return lk_interpolate(&walker->cell, walker->density);
}

/* Blends the next sample that passes the threshold, if there is one. `basis` is grid->basis, as a
   constant. */
LK_INLINE bool lk_walk(const lk_grid *grid, const lk_march *march, const lk_ray *ray, int basis,
                       bool sparsity, lk_walker *walker) {
    float sigma = 0.0f;
    while (!(sigma > march->sigma_threshold)) {
        walker->next = lk_next_sample(grid, ray, walker->next, &walker->cell) + 1;
        if (walker->next > ray->count) {
            return false;
        }
        sigma = lk_density_here(grid, walker);
    }
    LK_UNROLL
    for (int corner = 0; corner < 8; corner++) {
        if (walker->uncolored >> corner & 1) {
            float color[3] = {0.0f, 0.0f, 0.0f};
            if (walker->rows[corner] >= 0) {
                lk_row_color(grid, walker->rows[corner], basis, walker->basis, color);
            }
            for (int c = 0; c < 3; c++) {
                walker->color[c][corner] = color[c];
            }
        }
    }
    walker->uncolored = 0;
    walker->sample = lk_absorb(march, ray, walker->next - 1, sigma);
    walker->sample.before = walker->sums.light;
    LK_UNROLL
    for (int c = 0; c < 3; c++) {
        walker->sample.color[c] = 0.5f + lk_interpolate(&walker->cell, walker->color[c]);
    }
    lk_blend(&walker->sums, ray, &walker->sample, sparsity);
    walker->next = walker->sums.light < march->stop_threshold ? ray->count : walker->next;
    return true;
}

LK_INLINE void lk_render_ray(const lk_grid *grid, const lk_march *march, const lk_ray *ray,
                             int basis, bool sparsity, const lk_results *out, int64_t index) {
    lk_walker walker;
    lk_start_walk(&walker, ray);
    while (lk_walk(grid, march, ray, basis, sparsity, &walker)) {
    }
    lk_finish(&walker.sums, march);
    lk_store_sums(out, index, &walker.sums);
}

LK_INLINE lk_ray lk_pixel_ray(const lk_frame_args *args, int x, int y) {
    return lk_cast_from(&args->grid, &args->march, &args->view, (float)x + 0.5f, (float)y + 0.5f);
}

LK_INLINE void lk_raise_corners(const lk_frame_args *args, const lk_cell *cell, float weight) {
    LK_UNROLL
    for (int corner = 0; corner < 8; corner++) {
        lk_atomic_raise(args->weights + lk_corner_offset(args->grid.shape, cell, corner), weight);
    }
}

/* The maximum-weight render of one pixel, through a dense volume. */
LK_INLINE void lk_weigh_pixel(const lk_frame_args *args, int x, int y) {
    const lk_grid *grid = &args->grid;
    const lk_ray ray = lk_pixel_ray(args, x, y);
    float light = 1.0f;
    lk_cell cell;
    for (int i = 0; (i = lk_next_sample(grid, &ray, i, &cell)) < ray.count; i++) {
        float density[8];
        LK_UNROLL
        for (int corner = 0; corner < 8; corner++) {
            density[corner] = grid->values.density[lk_corner_offset(grid->shape, &cell, corner)];
        }
        const float sigma = lk_interpolate(&cell, density);
        if (sigma > args->march.sigma_threshold) {
            const float passes = lk_transmittance(sigma, ray.length);
            lk_raise_corners(args, &cell, light * (1.0f - passes));
            light *= passes;
            if (light < args->march.stop_threshold && i < ray.count - 1) {
                return;
            }
        }
    }
    if (args->march.last_sample_opaque && ray.count > 0) {
        cell = lk_cell_of(grid, &ray, ray.count - 1);
        lk_raise_corners(args, &cell, 1.0f);
    }
}

#endif
