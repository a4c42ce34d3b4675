/* A round of fitting steps: the occupancy once, then trace, smooth and update for each. */
#include "voxels/fit.h"

#include "core/arena.h"

static int slice_rows(const lk_voxel_fit_args *args) {
    return args->slices > 0 && args->grid.rows > 0 ? (args->grid.rows - 1) / args->slices + 1 : 0;
}

static lk_voxel_step carve(const lk_voxel_fit_args *args, lk_arena *arena, void **bits) {
    lk_voxel_step step = {.call = *args};
    lk_grid *grid = &step.call.grid;
    const size_t occupancy = lk_place_occupancy(grid->shape, NULL, &grid->occupancy);
    lk_place_occupancy(grid->shape, lk_arena_take(arena, occupancy), &grid->occupancy);
    *bits = lk_arena_take(arena, lk_find_occupancy_bytes(grid->shape));
    step.heads = lk_arena_take(arena, sizeof(int32_t) * grid->rows);
    step.records = lk_arena_take(arena, sizeof(lk_record) * args->capacity);
    step.errors = lk_arena_take(arena, sizeof(lk_ray_error) * args->rays);
    step.queue = lk_arena_take(arena, sizeof(lk_drawn_ray) * args->rays);
    step.queue_lengths = lk_arena_take(arena, sizeof(int) * LK_MAX_ROUND);
    step.variation = lk_arena_take(arena, sizeof(float) * LK_FIT_COLUMNS * slice_rows(args));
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
    const int rows = args->grid.rows, slice = slice_rows(args);
    LK_TRY(lk_find_occupancy(&step.call.grid, bits, target));
    LK_TRY(lk_zero(step.heads, sizeof(int32_t) * rows, target));
    LK_TRY(lk_zero(step.queue_lengths, sizeof(int) * args->steps, target));
    LK_TRY(lk_zero(args->record_counts, sizeof(int64_t) * args->steps, target));
    LK_TRY(lk_zero(args->squared_errors, sizeof(double) * args->steps, target));
    for (step.index = 0; step.index < args->steps; step.index++) {
        step.rates = args->schedule[step.index];
        if (slice > 0) {
            step.first_smoothed = (args->first_step + step.index) % args->slices * slice;
            step.items.count = lk_max(lk_min(slice, rows - step.first_smoothed), 0);
        }
        LK_TRY(LK_RUN(lk_voxel_fit_trace, &step, target));
        LK_TRY(LK_RUN(lk_voxel_fit_smooth, &step, target));
        LK_TRY(LK_RUN(lk_voxel_fit_update, &step, target));
    }
    return LK_OK;
}
