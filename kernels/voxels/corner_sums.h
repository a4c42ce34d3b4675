/* Gathering a walk's terms by voxel on the CPU, so that each voxel that a ray passes is written
   once rather than once for each sample. */
#ifndef LK_VOXELS_CORNER_SUMS_H
#define LK_VOXELS_CORNER_SUMS_H

#include "voxels/walk.h"

enum { LK_MOST_TERMS = 8 };

typedef void (*lk_emit)(void *context, int row, const float sums[LK_MOST_TERMS]);

typedef struct {
    int rows[8]; /* start as -1 */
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
        if (held->rows[corner] != walker->rows[corner]) {
            if (held->rows[corner] >= 0) {
                emit(context, held->rows[corner], held->sums[corner]);
            }
            held->rows[corner] = walker->rows[corner];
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
