/* Binning on the CPU: a counting sort between two parallel passes. */
#include "core/pool.h"
#include "spheres/stages.h"

enum { ITEMS_PER_TASK = 512 };

static void find_cells(const void *context, int task) {
    const lk_draw_args *args = context;
    const int end = lk_min((task + 1) * ITEMS_PER_TASK, args->sort.count);
    for (int item = task * ITEMS_PER_TASK; item < end; item++) {
        args->sort.keys[0][item] = lk_bin(&args->call.scene, &args->trace, item).cell;
    }
}

static void store_sorted(const void *context, int task) {
    const lk_draw_args *args = context;
    const int visible =
        (int)args->trace.starts[args->call.scene.views * lk_view_cells(&args->trace)];
    const int end = lk_min((task + 1) * ITEMS_PER_TASK, visible);
    for (int place = task * ITEMS_PER_TASK; place < end; place++) {
        lk_store_binned(&args->call.scene, &args->trace, place, (int)args->sort.values[0][place]);
    }
}

lk_status LK_CPU_BUILD(lk_sort_spheres)(const lk_draw_args *args, lk_target target) {
    (void)target;
    const int views = args->call.scene.views, items = args->sort.count;
    const int cells = views * lk_view_cells(&args->trace),
              tasks = lk_ceil_div(items, ITEMS_PER_TASK);
    memcpy(args->trace.cameras, args->call.cameras, sizeof(lk_camera) * views);
    for (int view = 0; args->call.poses && view < views; view++) {
        memcpy(args->trace.cameras[view].pose, &args->call.poses[view * LK_CAMERA_FLOATS],
               sizeof(float) * LK_POSE_FLOATS);
    }
    lk_parallel_for(tasks, find_cells, args);

    /* Each start is first the cell's end, and counts down as the cell fills from the back. */
    uint32_t *starts = args->trace.starts;
    memset(starts, 0, sizeof *starts * (cells + 1));
    for (int item = 0; item < items; item++) {
        starts[args->sort.keys[0][item]]++;
    }
    for (int cell = 1; cell <= cells; cell++) {
        starts[cell] += starts[cell - 1];
    }
    for (int item = items - 1; item >= 0; item--) {
        args->sort.values[0][--starts[args->sort.keys[0][item]]] = item;
    }
    lk_parallel_for(tasks, store_sorted, args);
    return LK_OK;
}

lk_status LK_CPU_BUILD(lk_check_spheres)(const lk_spheres_check_args *args, lk_target target) {
    (void)target;
    int problems = 0;
    for (int view = 0; view < args->scene.views; view++) {
        for (int sphere = 0; sphere < args->scene.count; sphere++) {
            problems |= lk_problems_of(&args->scene, view, sphere);
        }
    }
    *args->problems = problems;
    return LK_OK;
}
