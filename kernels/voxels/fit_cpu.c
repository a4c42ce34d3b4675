/* A fitting step on the CPU; fit.h has the method. Tasks take runs of rays, then runs of rows. */
#include "voxels/fit_rays.h"
#include "voxels/fit_rows.h"
#include "voxels/walk_cpu.h"

enum { TRACE_TASKS = 64, HELD_RECORDS = 256, ROWS_PER_TASK = 2048, ROWS_AHEAD = 16 };

/* Records wait here so that the threads seldom meet at the counter. */
typedef struct {
    const lk_voxel_step *step;
    int ray, count;
    int rows[HELD_RECORDS], rays[HELD_RECORDS];
    float sums[HELD_RECORDS][LK_MOST_TERMS];
} held_records;

static void push_held(held_records *held) {
    const lk_voxel_step *step = held->step;
    const int64_t first = lk_atomic_count(&step->call.record_counts[step->index], held->count);
    for (int i = 0; i < held->count; i++) {
        lk_push_record(step, first + i, held->rows[i], held->rays[i], held->sums[i]);
    }
    held->count = 0;
}

static void hold_record(void *context, int row, const float sums[LK_MOST_TERMS]) {
    held_records *held = context;
    __builtin_prefetch(&held->step->heads[row], 1);
    held->rows[held->count] = row;
    held->rays[held->count] = held->ray;
    memcpy(held->sums[held->count], sums, sizeof held->sums[0]);
    if (++held->count == HELD_RECORDS) {
        push_held(held);
    }
}

static void trace_ray(const lk_voxel_step *step, held_records *held) {
    const lk_voxel_fit_args *call = &step->call;
    const lk_drawn_ray drawn = lk_draw_ray(step, held->ray);
    lk_walker walker;
    lk_start_walk(&walker, &drawn.ray);
    walker.next = drawn.first;
    lk_corner_sums corners = lk_no_corner_sums();
    while (lk_walk(&call->grid, &call->march, &drawn.ray, false, &walker)) {
        float terms[LK_MOST_TERMS];
        lk_record_terms(call, &drawn.ray, &walker.sample, &walker.sums, true, terms);
        lk_add_terms(&corners, &walker, terms, hold_record, held);
    }
    lk_emit_rest(&corners, hold_record, held);
    lk_finish(&walker.sums, &call->march);
    lk_note_sums(step, &drawn, &walker.sums);
}

static int first_ray(const lk_voxel_step *step, int task) {
    return (int)((int64_t)step->call.rays * task / TRACE_TASKS);
}

static void trace_rays(const void *context, int task) {
    const lk_voxel_step step = *(const lk_voxel_step *)context;
    held_records held = {.step = &step};
    for (held.ray = first_ray(&step, task); held.ray < first_ray(&step, task + 1); held.ray++) {
        trace_ray(&step, &held);
    }
    push_held(&held);
}

lk_status LK_CPU_BUILD(lk_voxel_fit_trace)(const lk_voxel_step *args, lk_target target) {
    (void)target;
    if (lk_overflowed(args, args->index - 1)) {
        args->call.record_counts[args->index] = args->call.record_counts[args->index - 1];
    } else {
        lk_parallel_for(TRACE_TASKS, trace_rays, args);
    }
    return LK_OK;
}

typedef struct {
    const lk_voxel_step *step;
    double *errors; /* one for each task */
    lk_row_locks *locks;
} judge_job;

static void judge_rays(const void *context, int task) {
    const judge_job *job = context;
    const lk_voxel_step step = *job->step;
    double squares = 0.0;
    for (int ray = first_ray(&step, task); ray < first_ray(&step, task + 1); ray++) {
        squares += lk_judge_ray(&step, ray, step.call.grid.background.rows, job->locks);
    }
    job->errors[task] = squares;
}

lk_status LK_CPU_BUILD(lk_voxel_fit_judge)(const lk_voxel_step *args, lk_target target) {
    (void)target;
    if (!lk_overflowed(args, args->index)) {
        double errors[TRACE_TASKS] = {0};
        lk_row_locks locks = {0};
        lk_parallel_for(TRACE_TASKS, judge_rays, &(judge_job){args, errors, &locks});
        for (int task = 0; task < TRACE_TASKS; task++) {
            args->call.squared_errors[args->index] += errors[task];
        }
    }
    return LK_OK;
}

static void update_rows(const void *context, int task) {
    const lk_voxel_step step = *(const lk_voxel_step *)context;
    const int end = lk_min((task + 1) * ROWS_PER_TASK, step.call.grid.rows);
    for (int row = task * ROWS_PER_TASK; row < end; row++) {
        if (row + ROWS_AHEAD < end && step.heads[row + ROWS_AHEAD]) {
            __builtin_prefetch(&step.records[step.heads[row + ROWS_AHEAD] - 1]);
        }
        if (step.heads[row] || lk_is_smoothed(&step, row)) {
            float gradient[LK_FIT_COLUMNS];
            float *sh = step.call.grid.values.sh + (int64_t)row * LK_MAX_WIDTH;
            lk_gather_gradient(&step, row, step.heads[row], gradient);
            step.heads[row] = 0;
            if (step.call.moment_count == LK_SHARED_MOMENTS) {
                lk_update_row(&step, row, true, gradient, sh);
            } else {
                lk_update_row(&step, row, false, gradient, sh);
            }
        }
    }
}

lk_status LK_CPU_BUILD(lk_voxel_fit_update)(const lk_voxel_step *args, lk_target target) {
    (void)target;
    if (!lk_overflowed(args, args->index)) {
        lk_parallel_for(lk_ceil_div(args->call.grid.rows, ROWS_PER_TASK), update_rows, args);
    }
    return LK_OK;
}
