/* A block of the upscaler's network on the CPU. A task is a row, which it takes 48 pixels at a
   time, so that each tap's weights are read into L1 once for all of them. Sums are float32. */
#include "core/simd.h"
#include "upscaler/resampling.h"

enum { PIXELS = 48, GROUP = 8, OUTPUTS_OF_PIXEL = LK_GUIDES + LK_STATES };

LK_INLINE void add_halves(float *restrict to, const void *image, int pixel, int inputs,
                          float scale) {
    const uint16_t *from = (const uint16_t *)image + (int64_t)pixel * inputs;
    for (int c = 0; c < inputs; c++) {
        to[c] = lk_fma(scale, lk_half_to_float(from[c]), to[c]);
    }
}

LK_INLINE void read_input(const lk_block_args *args, int x, int y, int inputs, float *restrict to) {
    const int width = args->width;
    memset(to, 0, inputs * sizeof(float));
    if (x < 0 || x >= width) {
        return;
    }
    if (args->source == LK_FROM_TOKENS) {
        const uint8_t *codes = (const uint8_t *)args->image + (int64_t)(y * width + x) * inputs;
        for (int c = 0; c < inputs; c++) {
            to[c] = lk_e4m3_to_float(codes[c]);
        }
    } else if (args->source == LK_FROM_FINER) {
        for (int i = 0; i < 4; i++) {
            add_halves(to, args->image, (2 * y + i / 2) * 2 * width + 2 * x + i % 2, inputs, 0.25f);
        }
    } else {
        add_halves(to, args->image, y * width + x, inputs, 1.0f);
    }
    if (args->source == LK_FROM_SUM) {
        add_halves(to, args->coarser, y / 2 * (width / 2) + x / 2, inputs, 1.0f);
    }
}

static void write_result(const lk_block_args *args, int x, int y, const float *restrict sums) {
    const int64_t pixel = (int64_t)y * args->width + x;
    if (!args->state) {
        for (int c = 0; c < args->outputs; c++) {
            args->result[pixel * args->outputs + c] = lk_float_to_half(lk_larger(sums[c], 0.0f));
        }
        return;
    }
    uint16_t halves[LK_TOKEN_POSITIONS * OUTPUTS_OF_PIXEL];
    for (int c = 0; c < LK_TOKEN_POSITIONS * OUTPUTS_OF_PIXEL; c++) {
        const float bounded = lk_tanh(sums[c]);
        halves[c] = lk_float_to_half(c % OUTPUTS_OF_PIXEL < LK_GUIDES ? sums[c] : bounded);
    }
    for (int position = 0; position < LK_TOKEN_POSITIONS; position++) {
        const int column = 2 * x + position % 2, row = 2 * y + position / 2;
        const uint16_t *own = &halves[position * OUTPUTS_OF_PIXEL];
        memcpy(&args->result[(pixel * LK_TOKEN_POSITIONS + position) * LK_GUIDES], own,
               LK_GUIDES * sizeof *own);
        if (column < args->render_width && row < args->render_height) {
            memcpy(&args->state[row * args->render_width + column], &own[LK_GUIDES],
                   LK_STATES * sizeof *own);
        }
    }
}

/* to = start + from weights, for `count` pixels rounded up to whole groups. */
LK_INLINE void multiply(float *to, const float *start, int start_stride, const float *from,
                        const float *weights, int inputs, int count) {
    for (int first = 0; first < count; first += GROUP) {
        lk_multiply((lk_product){.rows = GROUP,
                                 .columns = LK_WIDE,
                                 .depth = inputs,
                                 .a = &from[first * inputs],
                                 .a_row = inputs,
                                 .a_column = 1,
                                 .b = weights,
                                 .start = &start[first * start_stride],
                                 .start_stride = start_stride,
                                 .out = &to[first * LK_WIDE]});
    }
}

LK_INLINE void run_row(const lk_block_args *args, int y, int inputs) {
    const float *wide = args->layers, *narrow = wide + lk_layer_size(9 * inputs, LK_WIDE);
    LK_ALIGNED float line[(PIXELS + 2) * LK_WIDE], hidden[PIXELS * LK_WIDE], sums[PIXELS * LK_WIDE];
    for (int left = 0; left < args->width; left += PIXELS) {
        const int count = lk_min(PIXELS, args->width - left);
        for (int i = 0; i < PIXELS; i++) {
            memcpy(&hidden[i * LK_WIDE], narrow - LK_WIDE, LK_WIDE * sizeof(float));
        }
        for (int row = lk_max(y - 1, 0); row <= lk_min(y + 1, args->height - 1); row++) {
            for (int i = 0; i < lk_ceil_div(count, GROUP) * GROUP + 2; i++) {
                read_input(args, left - 1 + i, row, inputs, &line[i * inputs]);
            }
            for (int dx = 0; dx < 3; dx++) {
                const float *tap = &wide[(3 * (row - y + 1) + dx) * inputs * LK_WIDE];
                multiply(hidden, hidden, LK_WIDE, &line[dx * inputs], tap, inputs, count);
            }
        }
        for (int i = 0; i < PIXELS * LK_WIDE; i++) {
            hidden[i] = lk_larger(hidden[i], 0.0f);
        }
        multiply(sums, &narrow[LK_WIDE * LK_WIDE], 0, hidden, narrow, LK_WIDE, count);
        for (int i = 0; i < count; i++) {
            write_result(args, left + i, y, &sums[i * LK_WIDE]);
        }
    }
}

static void block_row(const void *context, int y) {
    const lk_block_args args = *(const lk_block_args *)context;
    if (args.inputs == LK_WIDE) {
        run_row(&args, y, LK_WIDE);
    } else {
        run_row(&args, y, LK_WIDE / 2);
    }
}

lk_status LK_CPU_BUILD(lk_upscaler_block)(const lk_block_args *args, lk_target target) {
    (void)target;
    lk_parallel_for(args->height, block_row, args);
    return LK_OK;
}
