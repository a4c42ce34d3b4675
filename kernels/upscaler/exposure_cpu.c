/* Automatic exposure on the CPU. A task is a band of rows. */
#include "upscaler/exposure.h"

static void sum_band(const void *context, int band) {
    const lk_exposure_args *args = context;
    args->bands[band] = lk_band_luminance(args, band, 0, 1);
}

lk_status LK_CPU_BUILD(lk_auto_exposure)(const lk_exposure_args *args, lk_target target) {
    (void)target;
    lk_parallel_for(lk_band_count(args), sum_band, args);
    lk_luminance total = {0};
    for (int band = 0; band < lk_band_count(args); band++) {
        total = lk_merge_luminance(total, args->bands[band]);
    }
    *args->exposure = lk_exposure_of(total, args->key);
    return LK_OK;
}
