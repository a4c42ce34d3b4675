/* Channel statistics on the CPU: a task per band of rows. */
#include "core/pool.h"
#include "textures/stages.h"

static void summarize_band(const void *context, int band) {
    const lk_texture_statistics_args args = *(const lk_texture_statistics_args *)context;
    for (int c = 0; c < args.channels; c++) {
        args.summaries[band * args.channels + c] = lk_empty_summary();
    }
    for (int y = band; y < args.height; y += LK_STATISTICS_BANDS) {
        for (int c = 0; c < args.channels; c++) {
            lk_channel_summary summary = args.summaries[band * args.channels + c];
            for (int x = 0; x < args.width; x++) {
                summary = lk_summary_with(summary, lk_image_read(&args.source, x, y, c));
            }
            args.summaries[band * args.channels + c] = summary;
        }
    }
}

lk_status LK_CPU_BUILD(lk_statistics)(const lk_texture_statistics_args *args, lk_target target) {
    (void)target;
    lk_parallel_for(LK_STATISTICS_BANDS, summarize_band, args);
    return LK_OK;
}
