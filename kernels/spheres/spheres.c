/* The public functions: their workspaces, and their stages on either device. */
#include "spheres/spheres.h"

#include "core/arena.h"
#include "spheres/pulsar.h"
#include "spheres/stages.h"

static size_t item_count(const lk_sphere_scene *scene) {
    return (size_t)scene->views * scene->count;
}

static lk_trace carve_trace(const lk_sphere_scene *scene, lk_arena *arena) {
    lk_trace trace = {.falloff = lk_falloff_of(scene)};
    do {
        const int cells = lk_cells_across(scene->width, trace.levels) *
                          lk_cells_across(scene->height, trace.levels);
        trace.level_starts[trace.levels + 1] = trace.level_starts[trace.levels] + cells;
    } while (lk_level_reach(trace.levels++) < lk_max(scene->width, scene->height));
    trace.views = lk_arena_take(arena, sizeof(lk_view) * scene->views);
    trace.starts =
        lk_arena_take(arena, sizeof(uint32_t) * (scene->views * lk_view_cells(&trace) + 1));
    trace.spheres = lk_arena_take(arena, sizeof(int32_t) * item_count(scene));
    trace.pixels = lk_arena_take(arena, sizeof(lk_pixel_state) * lk_pixel_count(scene));
    trace.horizons = lk_arena_take(arena, sizeof(float) * lk_tile_index(scene, scene->views, 0, 0));
    if (scene->max_hits > 0) {
        trace.last_blended = lk_arena_take(arena, sizeof(uint64_t) * lk_pixel_count(scene));
    }
    if (scene->pulsar_gradient) {
        trace.last_tracked = lk_arena_take(arena, sizeof(uint64_t) * lk_pixel_count(scene));
    }
    return trace;
}

static lk_bins carve_bins(const lk_sphere_scene *scene, lk_arena *arena) {
    lk_bins bins;
    bins.records = lk_arena_take(arena, sizeof(lk_record) * item_count(scene));
    bins.entries = lk_arena_take(arena, sizeof(lk_entry) * item_count(scene));
    bins.tickets = lk_arena_take(arena, sizeof(lk_ticket) * item_count(scene));
    bins.scan_sums = lk_arena_take(arena, sizeof(uint32_t) * LK_SCAN_BLOCKS);
    bins.queue_lengths = lk_arena_take(arena, sizeof(uint32_t) * LK_QUEUES);
    bins.queues = lk_arena_take(arena, sizeof(uint32_t) * LK_QUEUES * lk_square_count(scene));
    return bins;
}

/* The numbers of workers and parts fill an H100. */
static void carve_backward(lk_differentiate_args *args, bool with_depth, lk_arena *arena) {
    const lk_sphere_scene *scene = &args->call.scene;
    args->quads = lk_ceil_div(scene->channels + 1, 4);
    args->slopes = lk_arena_take(arena, sizeof(lk_quad) * args->quads * lk_pixel_count(scene));
    args->depth_slopes =
        lk_arena_take(arena, with_depth ? sizeof(float) * lk_pixel_count(scene) : 0);
    args->small_workers = lk_max(2112 / scene->views, 16);
    args->large_workers = lk_max(2112 / scene->views, 4);
    args->camera_sums = lk_arena_take(arena, sizeof(float) * scene->views * LK_CAMERA_SUMS *
                                                 (args->small_workers + args->large_workers));
    args->level_parts = lk_max(4096 / scene->views, 16);
    const size_t parts = (size_t)lk_ceil_div(args->quads, LK_WIDE_QUADS) * scene->views *
                         lk_max(args->trace.levels - LK_FIRST_SHARED_LEVEL, 0) * args->level_parts;
    const int sums = LK_BALL_SUMS + 1 + 4 * (args->quads > 1 ? LK_WIDE_QUADS : 1);
    args->parts = lk_arena_take(arena, sizeof(float) * sums * parts);
}

size_t lk_spheres_trace_bytes(const lk_sphere_scene *scene) {
    lk_arena arena = {0};
    carve_trace(scene, &arena);
    return lk_arena_size(&arena);
}

size_t lk_spheres_render_scratch_bytes(const lk_sphere_scene *scene) {
    lk_arena arena = {0};
    carve_bins(scene, &arena);
    return lk_arena_size(&arena);
}

size_t lk_spheres_backward_scratch_bytes(const lk_sphere_scene *scene, bool with_depth) {
    lk_arena arena = {0};
    const lk_trace trace = carve_trace(scene, &(lk_arena){0});
    carve_backward(&(lk_differentiate_args){.call.scene = *scene, .trace = trace}, with_depth,
                   &arena);
    return lk_arena_size(&arena);
}

/* A framework may move the trace between the passes, so its layout must not depend on its address.
   The bindings check that it is aligned for its widest field. */
static lk_trace open_trace(const lk_sphere_scene *scene, void *memory) {
    return carve_trace(scene, &(lk_arena){.base = memory, .fixed = true});
}

lk_status lk_spheres_render(const lk_spheres_render_args *args, lk_target target) {
    const lk_draw_args draw = {.call = *args,
                               .trace = open_trace(&args->scene, args->trace),
                               .bins =
                                   carve_bins(&args->scene, &(lk_arena){.base = args->scratch})};
    LK_TRY(LK_RUN(lk_sort_spheres, &draw, target));
    return LK_RUN(lk_draw_spheres, &draw, target);
}

lk_status lk_spheres_backward(const lk_spheres_backward_args *args, lk_target target) {
    const lk_sphere_scene *scene = &args->scene;
    lk_differentiate_args job = {.call = *args, .trace = open_trace(scene, args->trace)};
    carve_backward(&job, args->depth_gradient.data != NULL, &(lk_arena){.base = args->scratch});
    return LK_RUN(lk_differentiate_spheres, &job, target);
}

lk_status lk_spheres_check(const lk_spheres_check_args *args, lk_target target) {
    LK_TRY(lk_zero(args->problems, 2 * sizeof *args->problems, target));
    return item_count(&args->scene) ? LK_RUN(lk_check_spheres, args, target) : LK_OK;
}

lk_status lk_pulsar_cameras(const lk_pulsar_args *args, lk_target target) {
    return LK_RUN(lk_convert_cameras, args, target);
}
