/* Prepare, warp and compare on the CPU. A task is a row, and a vector holds one pixel's channels.
   Each task copies the arguments, so that no store can alias them. */
#include "upscaler/resampling.h"

static void prepare_row(const void *context, int y) {
    const lk_upscale_args args = *(const lk_upscale_args *)context;
    for (int x = 0; x < args.size[0]; x++) {
        lk_prepare_pixel(&args, x, y);
    }
}

static void warp_row(const void *context, int y) {
    const lk_upscale_args args = *(const lk_upscale_args *)context;
    for (int x = 0; x < args.output_size[0]; x++) {
        lk_warp_pixel(&args, x, y);
    }
}

static void compare_row(const void *context, int y) {
    const lk_upscale_args args = *(const lk_upscale_args *)context;
    for (int x = 0; x < args.size[0]; x++) {
        lk_compare_pixel(&args, x, y);
    }
}

lk_status LK_CPU_BUILD(lk_upscaler_prepare)(const lk_upscale_args *args, lk_target target) {
    (void)target;
    lk_parallel_for(args->size[1], prepare_row, args);
    return LK_OK;
}

lk_status LK_CPU_BUILD(lk_upscaler_warp)(const lk_upscale_args *args, lk_target target) {
    (void)target;
    lk_parallel_for(args->output_size[1], warp_row, args);
    return LK_OK;
}

lk_status LK_CPU_BUILD(lk_upscaler_compare)(const lk_upscale_args *args, lk_target target) {
    (void)target;
    lk_parallel_for(args->size[1], compare_row, args);
    return LK_OK;
}
