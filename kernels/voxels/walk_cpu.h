/* A CPU thread following one ray, sample by sample. */
#ifndef LK_VOXELS_WALK_CPU_H
#define LK_VOXELS_WALK_CPU_H

#include "voxels/ray.h"

/* The voxels around a thread's latest sample. A voxel is a corner of about three samples in a row,
   so what was read for it is kept while it is one. */
typedef struct {
    int rows[8];
    float density[8];
    unsigned uncolored; /* a bit for each corner whose colour is not yet known */
} lk_corners;

LK_INLINE lk_corners lk_no_corners(void) {
    const lk_corners corners = {{-1, -1, -1, -1, -1, -1, -1, -1}, {0.0f}, 0};
    return corners;
}

/* Moves `corners` to a cell, and returns the density there. */
LK_INLINE float lk_enter_cell(const lk_grid *grid, const lk_cell *cell, lk_corners *corners) {
    int rows[8];
    LK_UNROLL
    for (int corner = 0; corner < 8; corner++) {
        rows[corner] = lk_row_at(grid, lk_corner_offset(grid->shape, cell, corner));
    }
    LK_UNROLL
    for (int corner = 0; corner < 8; corner++) {
        if (rows[corner] != corners->rows[corner]) {
            corners->rows[corner] = rows[corner];
            corners->density[corner] = rows[corner] < 0 ? 0.0f : grid->values.density[rows[corner]];
            corners->uncolored |= 1u << corner;
        }
    }
    return lk_interpolate(cell, corners->density);
}

typedef struct {
    int next;
    float basis[LK_MAX_BASIS];
    lk_corners corners;
    float color[3][8];
    lk_cell cell;
    lk_sample sample;
    lk_sums sums;
} lk_walker;

LK_INLINE void lk_start_walk(lk_walker *walker, const lk_ray *ray) {
    *walker = (lk_walker){.corners = lk_no_corners(), .sums = lk_no_sums()};
    lk_harmonics(ray->direction, walker->basis);
}

/* Blends the next sample that passes the threshold, if there is one. */
LK_INLINE bool lk_walk(const lk_grid *grid, const lk_march *march, const lk_ray *ray, bool sparsity,
                       lk_walker *walker) {
    float sigma = 0.0f;
    while (!(sigma > march->sigma_threshold)) {
        walker->next = lk_next_sample(grid, ray, walker->next, &walker->cell) + 1;
        if (walker->next > ray->count) {
            return false;
        }
        sigma = lk_enter_cell(grid, &walker->cell, &walker->corners);
    }
    for (unsigned left = walker->corners.uncolored; left; left &= left - 1) {
        const int corner = __builtin_ctz(left);
        float color[3] = {0.0f, 0.0f, 0.0f};
        const int row = walker->corners.rows[corner];
        if (row >= 0 && grid->basis == LK_MAX_BASIS) { /* a constant, so that it unrolls */
            lk_row_color(grid, row, LK_MAX_BASIS, walker->basis, color);
        } else if (row >= 0) {
            lk_row_color(grid, row, grid->basis, walker->basis, color);
        }
        for (int c = 0; c < 3; c++) {
            walker->color[c][corner] = color[c];
        }
    }
    walker->corners.uncolored = 0;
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

enum { LK_MOST_TERMS = 8 };

typedef void (*lk_emit)(void *context, int row, const float sums[LK_MOST_TERMS]);

/* A walk's terms by voxel, so that each is written once a visit and not once a sample. */
typedef struct {
    int rows[8];
    float sums[8][LK_MOST_TERMS];
} lk_corner_sums;

LK_INLINE lk_corner_sums lk_no_corner_sums(void) {
    return (lk_corner_sums){.rows = {-1, -1, -1, -1, -1, -1, -1, -1}};
}

/* Adds the terms of the walker's sample. A corner that has moved on is emitted first. */
LK_INLINE void lk_add_terms(lk_corner_sums *held, const lk_walker *walker,
                            const float terms[LK_MOST_TERMS], lk_emit emit, void *context) {
    LK_UNROLL
    for (int corner = 0; corner < 8; corner++) {
        if (held->rows[corner] != walker->corners.rows[corner]) {
            if (held->rows[corner] >= 0) {
                emit(context, held->rows[corner], held->sums[corner]);
            }
            held->rows[corner] = walker->corners.rows[corner];
            memset(held->sums[corner], 0, sizeof held->sums[corner]);
        }
        const float weight = lk_corner_weight(&walker->cell, corner);
        for (int i = 0; i < LK_MOST_TERMS; i++) {
            held->sums[corner][i] += weight * terms[i];
        }
    }
}

LK_INLINE void lk_emit_rest(const lk_corner_sums *held, lk_emit emit, void *context) {
    for (int corner = 0; corner < 8; corner++) {
        if (held->rows[corner] >= 0) {
            emit(context, held->rows[corner], held->sums[corner]);
        }
    }
}

#endif
