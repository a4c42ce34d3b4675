/* From a score for each voxel to links in C order, and back from rows to voxels. */
#ifndef LK_VOXELS_NUMBERING_H
#define LK_VOXELS_NUMBERING_H

#include "voxels/voxels.h"

LK_INLINE void lk_select_item(const lk_numbering_args *args, int voxel, lk_share share) {
    (void)share;
    args->mask[voxel] = args->scores[voxel] >= args->threshold;
}

LK_INLINE int lk_run_length(const lk_numbering_args *args, int run) {
    return lk_min(LK_RUN_VOXELS, args->volume - run * LK_RUN_VOXELS);
}

LK_INLINE void lk_count_item(const lk_numbering_args *args, int run, lk_share share) {
    (void)share;
    int count = 0;
    for (int i = 0; i < lk_run_length(args, run); i++) {
        count += args->mask[run * LK_RUN_VOXELS + i] != 0;
    }
    args->runs[run] = count;
}

LK_INLINE void lk_number_item(const lk_numbering_args *args, int run, lk_share share) {
    (void)share;
    uint32_t row = (uint32_t)args->runs[run];
    for (int i = 0; i < lk_run_length(args, run); i++) {
        const int voxel = run * LK_RUN_VOXELS + i;
        args->links[voxel] = args->mask[voxel] ? (int32_t)row++ : -1;
    }
}

LK_INLINE void lk_list_item(const lk_numbering_args *args, int voxel, lk_share share) {
    (void)share;
    if ((uint32_t)args->links[voxel] < (uint32_t)args->rows) {
        args->voxels[args->links[voxel]] = voxel;
    }
}

LK_INLINE void lk_check_item(const lk_numbering_args *args, int voxel, lk_share share) {
    (void)share;
    if (args->links[voxel] >= args->rows) {
        *args->stray = (int32_t)((uint32_t)args->links[voxel] + 1);
    }
}

#endif
