/* Conversion and validation on the CPU. A task is a run of pixels in reading order, and each
   conversion is one loop that the compiler vectorises. */
#include "core/atomic.h"
#include "core/pool.h"
#include "pixels/math.h"

enum { TASK_PIXELS = 16384 }; /* few enough for an lk_tally */

/* The part of a task that lies in one row. */
typedef struct {
    int64_t x, y;
    int count, left;
} span;

static int task_count(int64_t width, int height) {
    return (int)((width * height - 1) / TASK_PIXELS + 1);
}

static span span_at(int64_t x, int64_t y, int left, int64_t width) {
    const int count = width - x < left ? (int)(width - x) : left;
    return (span){x, y, count, left - count};
}

static span first_span(int task, int64_t width, int height) {
    const int64_t first = (int64_t)task * TASK_PIXELS, rest = width * height - first;
    return span_at(first % width, first / width, rest < TASK_PIXELS ? (int)rest : TASK_PIXELS,
                   width);
}

static uint8_t *address_of(const lk_frame *frame, span at) {
    return frame->data + at.y * frame->pitch + at.x * lk_format_bytes(frame->format);
}

typedef uint32_t any_word __attribute__((aligned(1), may_alias));
typedef uint16_t any_short __attribute__((aligned(1), may_alias));

LK_INLINE lk_packed load(const uint8_t *address, int bytes) {
    lk_packed pixel = {{bytes == 1 ? *address : bytes == 2 ? *(const any_short *)address : 0}};
    for (int i = 0; i < bytes / 4; i++) {
        pixel.words[i] = ((const any_word *)address)[i];
    }
    return pixel;
}

LK_INLINE void store(uint8_t *address, int bytes, lk_packed pixel) {
    if (bytes == 1) {
        *address = (uint8_t)pixel.words[0];
    } else if (bytes == 2) {
        *(any_short *)address = (uint16_t)pixel.words[0];
    }
    for (int i = 0; i < bytes / 4; i++) {
        ((any_word *)address)[i] = pixel.words[i];
    }
}

LK_INLINE void convert_span(lk_format from, lk_format to, const lk_convert_args args, span at) {
    const uint8_t *source = address_of(&args.from, at);
    uint8_t *result = address_of(&args.to, at);
    const int in = lk_format_bytes(from), out = lk_format_bytes(to);
#pragma GCC ivdep
    for (int64_t i = 0; i < at.count; i++) {
        store(result + i * out, out,
              lk_convert(from, to, load(source + i * in, in), &args, at.x + i));
    }
}

#define RUN_IF(FROM, TO)                                                                           \
    if (args->from.format == FROM && args->to.format == TO) {                                      \
        convert_span(FROM, TO, *args, at);                                                         \
        return;                                                                                    \
    }

/* Hot, or GCC takes the last loops of so long a chain for rare, and leaves them scalar. */
__attribute__((hot)) static void convert_any_span(const lk_convert_args *args, span at) {
    LK_CONVERSIONS(RUN_IF)
}

static void convert_task(const void *context, int task) {
    const lk_convert_args *args = context;
    for (span at = first_span(task, args->width, args->height); at.count > 0;
         at = span_at(0, at.y + 1, at.left, args->width)) {
        convert_any_span(args, at);
    }
}

lk_status LK_CPU_BUILD(lk_convert_pixels)(const lk_convert_args *args, lk_target target) {
    (void)target;
    lk_parallel_for(task_count(args->width, args->height), convert_task, args);
    return LK_OK;
}

static void nonfinite_task(const void *context, int task) {
    const lk_nonfinite_args *args = context;
    lk_tally tally = {0};
    for (span at = first_span(task, args->width, args->height); at.count > 0;
         at = span_at(0, at.y + 1, at.left, args->width)) {
        const any_word *words = (const any_word *)address_of(&args->color, at);
        for (int i = 0; i < 2 * at.count; i++) {
            lk_tally_halves(&tally, words[i]);
        }
    }
    lk_atomic_count(&args->counts[0], lk_sum_of_halves(tally.nans));
    lk_atomic_count(&args->counts[1], lk_sum_of_halves(tally.nonfinite - tally.nans));
}

lk_status LK_CPU_BUILD(lk_count_nonfinite)(const lk_nonfinite_args *args, lk_target target) {
    (void)target;
    lk_parallel_for(task_count(args->width, args->height), nonfinite_task, args);
    return LK_OK;
}
