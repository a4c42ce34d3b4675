/* The public functions: their workspaces, and their stages on either device. */
#include "spheres/spheres.h"

#include "core/arena.h"
#include "spheres/pulsar.h"
#include "spheres/stages.h"

static size_t item_count(const lk_sphere_scene *scene) {
    return (size_t)scene->views * scene->count;
}

static size_t pixel_count(const lk_sphere_scene *scene) {
    return (size_t)scene->views * scene->width * scene->height;
}

static lk_trace carve_trace(const lk_sphere_scene *scene, lk_arena *arena) {
    lk_trace trace = {0};
    int cells;
    do {
        cells = lk_cells_across(scene->width, trace.levels) *
                lk_cells_across(scene->height, trace.levels);
        trace.level_starts[trace.levels + 1] = trace.level_starts[trace.levels] + cells;
        trace.levels++;
    } while (cells > 1);
    trace.cameras = lk_arena_take(arena, sizeof(lk_camera) * scene->views);
    trace.starts =
        lk_arena_take(arena, sizeof(uint32_t) * (scene->views * lk_view_cells(&trace) + 1));
    trace.placed = lk_arena_take(arena, sizeof(lk_placed) * item_count(scene));
    trace.boxes = lk_arena_take(arena, sizeof(lk_box) * item_count(scene));
    trace.spheres = lk_arena_take(arena, sizeof(int32_t) * item_count(scene));
    trace.pixels = lk_arena_take(arena, sizeof(lk_pixel_state) * pixel_count(scene));
    trace.horizons = lk_arena_take(arena, sizeof(float) * lk_tile_index(scene, scene->views, 0, 0));
    if (scene->max_hits > 0) {
        trace.last_blended = lk_arena_take(arena, sizeof(uint64_t) * pixel_count(scene));
    }
    if (scene->pulsar_gradient) {
        trace.last_tracked = lk_arena_take(arena, sizeof(uint64_t) * pixel_count(scene));
    }
    return trace;
}

static lk_sort_args carve_sort(const lk_sphere_scene *scene, lk_arena *arena) {
    lk_sort_args sort = {.count = (int)item_count(scene)};
    for (int i = 0; i < 2; i++) {
        sort.keys[i] = lk_arena_take(arena, sizeof(uint32_t) * sort.count);
        sort.values[i] = lk_arena_take(arena, sizeof(uint32_t) * sort.count);
    }
    sort.scratch = lk_arena_take(arena, lk_sort_scratch_bytes(sort.count));
    return sort;
}

static void carve_backward(lk_differentiate_args *args, lk_arena *arena) {
    const lk_sphere_scene *scene = &args->call.scene;
    args->slope_floats = 4 + 4 * lk_ceil_div(scene->channels, 4);
    args->slopes = lk_arena_take(arena, sizeof(float) * args->slope_floats * pixel_count(scene));
    args->workers =
        lk_max(2112 / scene->views, 16); /* 16 blocks for each multiprocessor of an H100 */
    args->camera_sums =
        lk_arena_take(arena, sizeof(float) * scene->views * args->workers * LK_CAMERA_SUMS);
    if (scene->pulsar_gradient) {
        args->counts = lk_arena_take(arena, sizeof(float) * item_count(scene));
    }
}

size_t lk_spheres_trace_bytes(const lk_sphere_scene *scene) {
    lk_arena arena = {0};
    carve_trace(scene, &arena);
    return lk_arena_size(&arena);
}

size_t lk_spheres_render_scratch_bytes(const lk_sphere_scene *scene) {
    lk_arena arena = {0};
    carve_sort(scene, &arena);
    return lk_arena_size(&arena);
}

size_t lk_spheres_backward_scratch_bytes(const lk_sphere_scene *scene) {
    lk_arena arena = {0};
    carve_backward(&(lk_differentiate_args){.call.scene = *scene}, &arena);
    return lk_arena_size(&arena);
}

/* A framework may move the trace between the passes, so its layout must not depend on its address.
   The bindings check that it is aligned for its widest field. */
static lk_trace open_trace(const lk_sphere_scene *scene, void *memory) {
    return carve_trace(scene, &(lk_arena){.base = memory, .fixed = true});
}

lk_status lk_spheres_render(const lk_spheres_render_args *args, lk_target target) {
    lk_draw_args draw = {.call = *args,
                         .trace = open_trace(&args->scene, args->trace),
                         .sort = carve_sort(&args->scene, &(lk_arena){.base = args->scratch})};
    while (args->scene.views * lk_view_cells(&draw.trace) >> draw.sort.key_bits) {
        draw.sort.key_bits++;
    }
    LK_TRY(LK_RUN(lk_sort_spheres, &draw, target));
    return LK_RUN(lk_draw_spheres, &draw, target);
}

lk_status lk_spheres_backward(const lk_spheres_backward_args *args, lk_target target) {
    const lk_sphere_scene *scene = &args->scene;
    lk_differentiate_args job = {.call = *args, .trace = open_trace(scene, args->trace)};
    carve_backward(&job, &(lk_arena){.base = args->scratch});
    return LK_RUN(lk_differentiate_spheres, &job, target);
}

lk_status lk_spheres_check(const lk_spheres_check_args *args, lk_target target) {
    LK_TRY(lk_zero(args->problems, 2 * sizeof *args->problems, target));
    return item_count(&args->scene) ? LK_RUN(lk_check_spheres, args, target) : LK_OK;
}

lk_status lk_pulsar_cameras(const lk_pulsar_args *args, lk_target target) {
    return LK_RUN(lk_convert_cameras, args, target);
}
