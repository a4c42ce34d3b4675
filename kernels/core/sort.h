/* A stable radix sort on the GPU. Its file is the only one that includes CUB, which compiles
 * slowly. */
#ifndef LK_CORE_SORT_H
#define LK_CORE_SORT_H

#include "core/common.h"

typedef struct {
    int count, key_bits;
    uint32_t *keys[2], *values[2]; /* [count] each; the input is in the first of each */
    void *scratch;                 /* lk_sort_scratch_bytes(count) */
} lk_sort_args;

/* A bound, as CUB itself can only be asked with a GPU at hand. The sort checks it. */
LK_INLINE size_t lk_sort_scratch_bytes(int count) {
    return (size_t)count + (1 << 20);
}

/* Leaves the sorted pairs in keys[0] and values[0], by swapping the pointers if need be. */
LK_API lk_status lk_sort_pairs_cuda(lk_sort_args *args, lk_target target);

#endif
