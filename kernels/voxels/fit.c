/* A round of fitting steps: the occupancy once, then trace, judge, smooth and update for each. */
#include "voxels/fit.h"

#include "core/arena.h"

static int slice_rows(const lk_voxel_fit_args *args, int rows) {
    return args->slices > 0 && rows > 0 ? (rows - 1) / args->slices + 1 : 0;
}

/* Sets the run of `rows` that the step smooths, with `items` for each. */
static void take_slice(lk_voxel_step *step, int rows, int items) {
    const lk_voxel_fit_args *args = &step->call;
    const int slice = slice_rows(args, rows);
    step->first_smoothed = (args->first_step + step->index) % lk_max(args->slices, 1) * slice;
    step->items.count = items * lk_max(lk_min(slice, rows - step->first_smoothed), 0);
}

static size_t background_bytes(const lk_background *background) {
    return 4 * sizeof(int64_t) * background->rows * background->layers;
}

static lk_status step_background(lk_voxel_step *step, lk_target target) {
    const lk_background *background = &step->call.grid.background;
    take_slice(step, background->rows, background->layers);
    LK_TRY(LK_RUN(lk_background_fit_smooth, step, target));
    step->items.count = background->rows * background->layers;
    return LK_RUN(lk_background_fit_update, step, target);
}

static lk_voxel_step carve(const lk_voxel_fit_args *args, lk_arena *arena, void **bits) {
    lk_voxel_step step = {.call = *args};
    lk_grid *grid = &step.call.grid;
    const size_t occupancy = lk_place_occupancy(grid->shape, NULL, &grid->occupancy);
    lk_place_occupancy(grid->shape, lk_arena_take(arena, occupancy), &grid->occupancy);
    *bits = lk_arena_take(arena, lk_find_occupancy_bytes(grid->shape));
    step.heads = lk_arena_take(arena, sizeof(int32_t) * grid->rows);
    step.records = lk_arena_take(arena, sizeof(lk_record) * args->capacity);
    step.traced = lk_arena_take(arena, sizeof(lk_traced_ray) * args->rays);
    step.errors = lk_arena_take(arena, sizeof(lk_ray_error) * args->rays);
    step.queue = lk_arena_take(arena, sizeof(lk_drawn_ray) * args->rays);
    step.queue_lengths = lk_arena_take(arena, sizeof(int) * LK_MAX_ROUND);
    step.variation =
        lk_arena_take(arena, sizeof(float) * LK_FIT_COLUMNS * slice_rows(args, grid->rows));
    step.to_background = lk_arena_take(arena, background_bytes(&grid->background));
    return step;
}

size_t lk_voxel_fit_bytes(const lk_voxel_fit_args *args) {
    lk_arena arena = {0};
    void *bits;
    carve(args, &arena, &bits);
    return lk_arena_size(&arena);
}

lk_status lk_voxel_fit(const lk_voxel_fit_args *args, lk_target target) {
    void *bits;
    lk_voxel_step step = carve(args, &(lk_arena){.base = args->workspace}, &bits);
    const int rows = args->grid.rows;
    memcpy(step.backdrop, args->march.background, sizeof step.backdrop);
    memset(step.call.march.background, 0, sizeof step.backdrop);
    LK_TRY(lk_zero(step.to_background, background_bytes(&args->grid.background), target));
    LK_TRY(lk_find_occupancy(&step.call.grid, bits, target));
    LK_TRY(lk_zero(step.heads, sizeof(int32_t) * rows, target));
    LK_TRY(lk_zero(step.queue_lengths, sizeof(int) * args->steps, target));
    LK_TRY(lk_zero(args->record_counts, sizeof(int64_t) * args->steps, target));
    LK_TRY(lk_zero(args->squared_errors, sizeof(double) * args->steps, target));
    for (step.index = 0; step.index < args->steps; step.index++) {
        step.rates = args->schedule[step.index];
        LK_TRY(LK_RUN(lk_voxel_fit_trace, &step, target));
        LK_TRY(LK_RUN(lk_voxel_fit_judge, &step, target));
        if (args->grid.background.rows) {
            LK_TRY(step_background(&step, target));
        }
        take_slice(&step, rows, 1);
        LK_TRY(LK_RUN(lk_voxel_fit_smooth, &step, target));
        LK_TRY(LK_RUN(lk_voxel_fit_update, &step, target));
    }
    return LK_OK;
}
