/* Binning on the CPU: a counting sort between two parallel passes. */
#include "core/pool.h"
#include "spheres/stages.h"

enum { ITEMS_PER_TASK = 512 };

static int item_count(const lk_draw_args *args) {
    return args->call.scene.views * args->call.scene.count;
}

static void find_cells(const void *context, int task) {
    const lk_draw_args *args = context;
    const lk_sphere_scene *scene = &args->call.scene;
    const int end = lk_min((task + 1) * ITEMS_PER_TASK, item_count(args));
    for (int item = task * ITEMS_PER_TASK; item < end; item++) {
        const int view = item / scene->count;
        const lk_view *seen = &args->trace.views[view];
        const lk_box box = lk_bin(scene, &seen->camera, &seen->lens, view, item % scene->count).box;
        args->bins.tickets[item].cell =
            lk_is_empty(box) ? LK_NO_CELL : lk_cell_of(scene, &args->trace, view, box);
    }
}

/* Places hold items until this leaves their spheres' numbers. */
static void store_sorted(const void *context, int task) {
    const lk_draw_args *args = context;
    const lk_sphere_scene *scene = &args->call.scene;
    const int visible = (int)args->trace.starts[scene->views * lk_view_cells(&args->trace)];
    const int end = lk_min((task + 1) * ITEMS_PER_TASK, visible);
    for (int place = task * ITEMS_PER_TASK; place < end; place++) {
        const int item = args->trace.spheres[place];
        const int view = item / scene->count, sphere = item % scene->count;
        const lk_view *seen = &args->trace.views[view];
        const lk_binned binned = lk_bin(scene, &seen->camera, &seen->lens, view, sphere);
        args->bins.records[place].placed = binned.placed;
        args->bins.boxes[place] = binned.box;
        args->trace.spheres[place] = sphere;
    }
}

lk_status LK_CPU_BUILD(lk_sort_spheres)(const lk_draw_args *args, lk_target target) {
    (void)target;
    const lk_spheres_render_args *call = &args->call;
    const int items = item_count(args), tasks = lk_ceil_div(items, ITEMS_PER_TASK);
    const int cells = call->scene.views * lk_view_cells(&args->trace);
    for (int view = 0; view < call->scene.views; view++) {
        args->trace.views[view] = lk_view_of(call, &call->cameras[view], view);
    }
    lk_parallel_for(tasks, find_cells, args);

    /* Each start is first the cell's end, and counts down as the cell fills from the back. */
    uint32_t *starts = args->trace.starts;
    const lk_ticket *tickets = args->bins.tickets;
    memset(starts, 0, sizeof *starts * (cells + 1));
    for (int item = 0; item < items; item++) {
        if (tickets[item].cell != LK_NO_CELL) {
            starts[tickets[item].cell]++;
        }
    }
    for (int cell = 1; cell <= cells; cell++) {
        starts[cell] += starts[cell - 1];
    }
    for (int item = items - 1; item >= 0; item--) {
        if (tickets[item].cell != LK_NO_CELL) {
            args->trace.spheres[--starts[tickets[item].cell]] = item;
        }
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
