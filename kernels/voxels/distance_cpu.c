/* The distance transform on the CPU; distance.h has the method. A task sweeps several neighbouring
   lines in step, so that it uses whole cache lines and their chains of lookups overlap. */
#include "voxels/distance.h"

enum { MOST_LINES = 64, GROUPS_PER_TASK = 4, TABLE_ENTRIES = 2 * (LK_MAX_SIDE + 1) };

static void find_nearest(const void *context, int x) {
    const lk_codes_args *args = context;
    const int length = args->shape.side[2], far = lk_longest_side(args->shape);
    for (int y = 0; y < args->shape.side[1]; y++) {
        const int start = lk_offset(args->shape, x, y, 0);
        const int32_t *links = args->links + start;
        uint16_t *distances = (uint16_t *)args->workspace + start;
        for (int z = 0, before = -far; z < length; z++) {
            before = links[z] >= 0 ? z : before;
            distances[z] = (uint16_t)lk_min(z - before, far);
        }
        for (int z = length - 1, after = length + far; z >= 0; z--) {
            after = links[z] >= 0 ? z : after;
            distances[z] = (uint16_t)lk_min(distances[z], after - z);
        }
    }
}

typedef struct {
    lk_lines lines;
    int together;
    uint16_t *distances;
} sweep_job;

static void sweep_together(sweep_job job, int first) {
    const int length = job.lines.length;
    const int count = lk_min(job.together, job.lines.count - first);
    int starts[MOST_LINES], results[MOST_LINES];
    int16_t last[TABLE_ENTRIES];
    for (int backward = 0; backward < 2; backward++) {
        memset(last, LK_NEVER, sizeof *last * count * (length + 1));
        for (int line = 0; line < count; line++) {
            starts[line] = lk_line_start(job.lines, first + line);
            results[line] = LK_MAX_SIDE;
        }
        for (int i = 0; i < length; i++) {
            uint16_t *layer = job.distances + (backward ? length - 1 - i : i) * job.lines.stride;
            for (int line = 0; line < count; line++) {
                results[line] =
                    lk_sweep(results[line], layer[starts[line]], i, length, last + line, count);
                layer[starts[line]] = (uint16_t)results[line];
            }
        }
    }
}

/* A task takes several groups, or two threads would write to the same cache lines at once. */
static void sweep_lines(const void *context, int task) {
    const sweep_job job = *(const sweep_job *)context;
    const int start = task * GROUPS_PER_TASK * job.together;
    const int end = lk_min(start + GROUPS_PER_TASK * job.together, job.lines.count);
    for (int first = start; first < end; first += job.together) {
        sweep_together(job, first);
    }
}

static void write_codes(const void *context, int x) {
    const lk_codes_args args = *(const lk_codes_args *)context;
    const uint16_t *distances = args.workspace;
    for (int i = lk_offset(args.shape, x, 0, 0); i < lk_offset(args.shape, x + 1, 0, 0); i++) {
        const int32_t link = args.links[i];
        args.out[i] = link >= 0 ? link : -distances[i];
    }
}

lk_status LK_CPU_BUILD(lk_distance_codes)(const lk_codes_args *args, lk_target target) {
    (void)target;
    lk_parallel_for(args->shape.side[0], find_nearest, args);
    for (int axis = 1; axis >= 0; axis--) {
        const lk_lines lines = lk_lines_along(args->shape, axis);
        const sweep_job job = {lines, lk_min(MOST_LINES, TABLE_ENTRIES / (lines.length + 1)),
                               args->workspace};
        lk_parallel_for(lk_ceil_div(lines.count, GROUPS_PER_TASK * job.together), sweep_lines,
                        &job);
    }
    lk_parallel_for(args->shape.side[0], write_codes, args);
    return LK_OK;
}
