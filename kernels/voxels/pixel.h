/* What one thread does for one pixel, on either device. */
#ifndef LK_VOXELS_PIXEL_H
#define LK_VOXELS_PIXEL_H

#include "core/atomic.h"
#include "voxels/ray.h"

LK_INLINE lk_ray lk_pixel_ray(const lk_frame_args *args, int x, int y) {
    const lk_line line = lk_pixel_line(&args->view, x, y);
    return lk_cast(&args->grid, &args->march, &line);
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
