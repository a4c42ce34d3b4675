/* The upscaler's last stage on the CPU. A task is an output row, which it takes 64 pixels at a
   time: it gathers them one by one, and does the rest with a pixel in each lane. */
#include "core/simd.h"
#include "upscaler/blend_steps.h"

enum { PIXELS = 64 };

typedef float lanes[PIXELS];

typedef struct {
    LK_ALIGNED lanes around[LK_AROUND], inputs[LK_FILTER_INPUTS], first[LK_FILTER_FIRST],
        second[LK_FILTER_SECOND], z[LK_FILTER_OUTPUTS], blended[LK_BLENDED];
} tile;

LK_INLINE void take(float *values, lanes *from, int count, int pixel) {
#pragma GCC unroll 128
    for (int i = 0; i < count; i++) {
        values[i] = from[i][pixel];
    }
}

LK_INLINE void put(lanes *to, const float *values, int count, int pixel) {
#pragma GCC unroll 128
    for (int i = 0; i < count; i++) {
        to[i][pixel] = values[i];
    }
}

/* Gives the next layer. */
LK_INLINE const float *apply(const float *layer, lanes *from, int inputs, lanes *to, int outputs,
                             int stored, float least) {
    lk_multiply((lk_product){.rows = outputs,
                             .columns = PIXELS,
                             .depth = inputs,
                             .a = layer,
                             .a_row = 1,
                             .a_column = stored,
                             .b = from[0],
                             .out = to[0]});
    for (int i = 0; i < outputs; i++) {
        const float bias = layer[inputs * stored + i];
        for (int pixel = 0; pixel < PIXELS; pixel++) {
            to[i][pixel] = lk_larger(to[i][pixel] + bias, least);
        }
    }
    return layer + lk_layer_size(inputs, stored);
}

LK_INLINE void filter(const lk_upscale_args *restrict args, tile *restrict t, bool ldr) {
    for (int pixel = 0; pixel < PIXELS; pixel++) {
        float around[LK_AROUND], inputs[LK_FILTER_INPUTS];
        take(around, t->around, LK_AROUND, pixel);
        lk_filter_inputs(args, around, ldr, inputs);
        put(t->inputs, inputs, LK_FILTER_INPUTS, pixel);
    }
    const float *layer = args->layers;
    layer =
        apply(layer, t->inputs, LK_FILTER_INPUTS, t->first, LK_FILTER_FIRST, LK_FILTER_FIRST, 0);
    layer =
        apply(layer, t->first, LK_FILTER_FIRST, t->second, LK_FILTER_SECOND, LK_FILTER_SECOND, 0);
    apply(layer, t->second, LK_FILTER_SECOND, t->z, LK_FILTER_OUTPUTS, LK_FILTER_PADDED, -INFINITY);
    const float inverse_exposure = lk_inverse(args->buffers.clock->exposure);
    for (int pixel = 0; pixel < PIXELS; pixel++) {
        float around[LK_AROUND], z[LK_FILTER_OUTPUTS], blended[LK_BLENDED];
        take(around, t->around, LK_AROUND, pixel);
        take(z, t->z, LK_FILTER_OUTPUTS, pixel);
        lk_blend(around, z, inverse_exposure, ldr, blended);
        put(t->blended, blended, LK_BLENDED, pixel);
    }
}

static void blend_row(const void *context, int y) {
    const lk_upscale_args args = *(const lk_upscale_args *)context;
    const int width = args.output_size[0];
    tile t;
    for (int left = 0; left < width; left += PIXELS) {
        for (int pixel = 0; pixel < PIXELS; pixel++) {
            float around[LK_AROUND];
            lk_gather_around(&args, lk_min(left + pixel, width - 1), y, around);
            put(t.around, around, LK_AROUND, pixel);
        }
        if (args.ldr) {
            filter(&args, &t, true);
        } else {
            filter(&args, &t, false);
        }
        for (int pixel = 0; pixel < lk_min(PIXELS, width - left); pixel++) {
            float blended[LK_BLENDED];
            take(blended, t.blended, LK_BLENDED, pixel);
            lk_store_pixel(&args, left + pixel, y, blended);
        }
    }
}

lk_status LK_CPU_BUILD(lk_upscaler_blend)(const lk_upscale_args *args, lk_target target) {
    (void)target;
    lk_parallel_for(args->output_size[1], blend_row, args);
    return LK_OK;
}
