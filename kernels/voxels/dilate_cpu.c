/* Dilation on the CPU: a task for each slab, which merges nine lines and then spreads along z. */
#include "voxels/math.h"

static void dilate_slab(const void *context, int x) {
    const lk_dilate_args *args = context;
    const lk_shape shape = args->shape;
    const int length = shape.side[2];
    uint8_t merged[LK_MAX_SIDE + 2];
    merged[0] = merged[length + 1] = 0;
    for (int y = 0; y < shape.side[1]; y++) {
        const uint8_t *lines[9];
        for (int i = 0; i < 9; i++) {
            const int near_x = lk_min(lk_max(x + i / 3 - 1, 0), shape.side[0] - 1);
            const int near_y = lk_min(lk_max(y + i % 3 - 1, 0), shape.side[1] - 1);
            lines[i] = args->mask + lk_offset(shape, near_x, near_y, 0);
        }
        for (int z = 0; z < length; z++) {
            uint8_t any = 0;
            LK_UNROLL
            for (int i = 0; i < 9; i++) {
                any |= lines[i][z];
            }
            merged[z + 1] = any;
        }
        uint8_t *out = args->out + lk_offset(shape, x, y, 0);
        for (int z = 0; z < length; z++) {
            out[z] = (merged[z] | merged[z + 1] | merged[z + 2]) != 0;
        }
    }
}

lk_status LK_CPU_BUILD(lk_voxel_dilate)(const lk_dilate_args *args, lk_target target) {
    (void)target;
    lk_parallel_for(args->shape.side[0], dilate_slab, args);
    return LK_OK;
}
