/* Channel statistics, and the error of a decoded region, on the CPU: a task per band of rows. */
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

typedef struct {
    const lk_texture_decode_args *args;
    double (*sums)[LK_TEXTURE_CHANNELS]; /* a row per band */
} measuring;

static void measure_band(const void *context, int band) {
    const measuring *job = context;
    const lk_texture_decode_args args = *job->args;
    for (int y = band; y < args.region.height; y += LK_STATISTICS_BANDS) {
        for (int c = 0; c < args.texture.channels; c++) {
            double sum = 0.0;
            for (int x = 0; x < args.region.width; x++) {
                sum += lk_squared_error(&args, x, y, c);
            }
            job->sums[band][c] += sum;
        }
    }
}

lk_status LK_CPU_BUILD(lk_measure)(const lk_texture_decode_args *args, lk_target target) {
    (void)target;
    double sums[LK_STATISTICS_BANDS][LK_TEXTURE_CHANNELS] = {0};
    lk_parallel_for(LK_STATISTICS_BANDS, measure_band, &(measuring){args, sums});
    for (int band = 0; band < LK_STATISTICS_BANDS; band++) {
        for (int c = 0; c < args->texture.channels; c++) {
            args->mse[c] += sums[band][c] / (args->region.width * args->region.height);
        }
    }
    return LK_OK;
}
