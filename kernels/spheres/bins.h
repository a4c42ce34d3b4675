/* Sorting spheres by size and place, in memory that depends on their number alone.

   Level l has square cells of 4 * 2^l pixels. A sphere goes to the lowest level whose cells span
   its box, and there to the one cell that holds the box's top left corner. So the spheres that
   touch a tile lie in two runs of cells on each level, and each level holds spheres of about one
   size. */
#ifndef LK_SPHERES_BINS_H
#define LK_SPHERES_BINS_H

#include "spheres/math.h"

enum { LK_FIRST_CELL_BITS = 2, LK_MAX_LEVELS = 13 };

typedef struct __attribute__((aligned(16))) {
    lk_vec3 center;
    float radius;
} lk_placed;

/* A pixel after blending. */
typedef struct __attribute__((aligned(8))) {
    float top, total;
} lk_pixel_state;

/* What rendering leaves for the backward pass. Spheres of all views are sorted by (view, level,
   row, column, number), with the culled ones last. */
typedef struct {
    int levels;
    int level_starts[LK_MAX_LEVELS + 1]; /* first cell of each; the last is the cells of a view */
    lk_camera *cameras;                  /* [views] */
    uint32_t *starts;                    /* [views * cells + 1]: first sphere of each cell */
    lk_placed *placed;                   /* [views * count] */
    lk_box *boxes;
    int32_t *spheres;       /* their numbers within the view */
    lk_pixel_state *pixels; /* [views, height, width] */
    uint64_t *last_blended; /* the rank by key of each pixel's last hit, or NULL */
    uint64_t *last_tracked; /* by depth; only for Pulsar's gradient */
    float *horizons;        /* the GPU's: one for each tile; see lk_pixel_horizon */
} lk_trace;

LK_INLINE int lk_cells_across(int pixels, int level) {
    return ((pixels - 1) >> (level + LK_FIRST_CELL_BITS)) + 1;
}

LK_INLINE int lk_view_cells(const lk_trace *trace) {
    return trace->level_starts[trace->levels];
}

LK_INLINE int lk_cell_at(const lk_sphere_scene *scene, const lk_trace *trace, int view, int level,
                         int column, int row) {
    return view * lk_view_cells(trace) + trace->level_starts[level] +
           row * lk_cells_across(scene->width, level) + column;
}

typedef struct {
    lk_placed placed;
    lk_box box;
    uint32_t cell; /* one past the last if it is culled */
} lk_binned;

/* `item` is view * count + sphere. */
LK_INLINE lk_binned lk_bin(const lk_sphere_scene *scene, const lk_trace *trace, int item) {
    const int view = item / scene->count, sphere = item % scene->count;
    const lk_camera *camera = &trace->cameras[view];
    const lk_lens lens = lk_lens_of(scene, camera, scene->orthographic);
    const lk_ball ball = lk_ball_of(scene, camera, &lens, view, sphere);
    lk_binned binned;
    binned.placed.center = ball.center;
    binned.placed.radius = ball.radius;
    binned.box = lk_box_of(scene, &lens, ball, lk_opacity_of(scene, view, sphere));
    const int reach =
        lk_max(binned.box.right - binned.box.left, binned.box.bottom - binned.box.top);
    int bits = LK_FIRST_CELL_BITS;
    while (reach > 1 << bits) {
        bits++;
    }
    binned.cell = reach < 0 ? scene->views * lk_view_cells(trace)
                            : lk_cell_at(scene, trace, view, bits - LK_FIRST_CELL_BITS,
                                         binned.box.left >> bits, binned.box.top >> bits);
    return binned;
}

LK_INLINE void lk_store_binned(const lk_sphere_scene *scene, const lk_trace *trace, int place,
                               int item) {
    const lk_binned binned = lk_bin(scene, trace, item);
    trace->placed[place] = binned.placed;
    trace->boxes[place] = binned.box;
    trace->spheres[place] = item % scene->count;
}

/* Places in the sorted order. */
typedef struct {
    uint32_t begin, end;
} lk_run;

/* Run `number`, of 2 * levels, for a tile whose rows lie in one cell of level 0. */
LK_INLINE lk_run lk_tile_run(const lk_sphere_scene *scene, const lk_trace *trace, int view,
                             lk_box tile, int number) {
    const int level = number / 2, bits = level + LK_FIRST_CELL_BITS;
    const int row = (tile.top >> bits) - number % 2;
    lk_run run = {0, 0};
    if (level < trace->levels && row >= 0) {
        const int last = lk_min(tile.right, scene->width - 1) >> bits;
        run.begin = trace->starts[lk_cell_at(scene, trace, view, level,
                                             lk_max((tile.left >> bits) - 1, 0), row)];
        run.end = trace->starts[lk_cell_at(scene, trace, view, level, last, row) + 1];
    }
    return run;
}

/* Levels first .. end - 1 of a view. */
LK_INLINE lk_run lk_level_run(const lk_trace *trace, int view, int first, int end) {
    const uint32_t *starts = &trace->starts[view * lk_view_cells(trace)];
    const lk_run run = {starts[trace->level_starts[first]], starts[trace->level_starts[end]]};
    return run;
}

LK_INLINE bool lk_boxes_meet(lk_box a, lk_box b) {
    return (a.left <= b.right) & (b.left <= a.right) & (a.top <= b.bottom) & (b.top <= a.bottom);
}

LK_INLINE lk_ball lk_sorted_ball(const lk_sphere_scene *scene, const lk_trace *trace,
                                 const lk_lens *lens, int view, uint32_t place) {
    const lk_placed placed = trace->placed[place];
    return lk_ball_at(lens, placed.center, placed.radius,
                      lk_opacity_of(scene, view, trace->spheres[place]));
}

#endif
