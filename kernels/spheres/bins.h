/* Sorting spheres by size and place, in memory that depends on their number alone.

   A sphere goes to the lowest level whose reach, 4 * 2^level pixels, spans its box, and there to
   the one square cell that holds the box's top left corner. So the spheres that touch a tile lie in
   a few runs of cells on each level, and each level holds spheres of about one size. */
#ifndef LK_SPHERES_BINS_H
#define LK_SPHERES_BINS_H

#include "spheres/math.h"

enum {
    LK_MAX_LEVELS = 13,
    LK_SQUARE = 16,    /* pixels a side that a block of the GPU draws */
    LK_LEVEL_RUNS = 5, /* rows of cells that reach a square */
    LK_NO_CELL = INT32_MAX,
    LK_SCAN_BLOCKS = 256,
    LK_QUEUES = 32, /* of squares, by how many spheres reach them */
};

typedef struct __attribute__((aligned(16))) {
    lk_camera camera;
    lk_lens lens;
    float padding[2];
} lk_view;

/* A pixel after blending. */
typedef struct __attribute__((aligned(8))) {
    float top, total;
} lk_pixel_state;

/* What rendering leaves for the backward pass. The spheres that are not culled have *places*, in
   order of (view, level, row, column, number). */
typedef struct {
    int levels;
    int level_starts[LK_MAX_LEVELS + 1]; /* first cell of each; the last is the cells of a view */
    lk_falloff falloff;
    lk_view *views;
    uint32_t *starts;       /* [views * cells + 1]: first place of each cell */
    int32_t *spheres;       /* [views * count]: each place's number within the view */
    lk_pixel_state *pixels; /* [views, height, width] */
    uint64_t *last_blended; /* the rank by key of each pixel's last hit, or NULL */
    uint64_t *last_tracked; /* by depth; only for Pulsar's gradient */
    float *horizons;        /* the GPU's: one for each tile; see lk_pixel_horizon */
} lk_trace;

/* One sector of the GPU's memory. The CPU fills in only `placed`. */
typedef struct {
    lk_placed placed;
    float features[3]; /* the first */
    uint32_t box;      /* the low bytes of left, top, right - left and bottom - top */
} lk_record;

typedef struct __attribute__((aligned(8))) {
    int32_t sphere;
    uint32_t cell;
} lk_entry;

/* An item's cell, and how many came there before it. */
typedef struct __attribute__((aligned(8))) {
    uint32_t cell, arrival;
} lk_ticket;

/* What only rendering needs. An *item* is view * count + sphere. */
typedef struct {
    lk_record *records; /* by item on the GPU, and by place on the CPU */
    lk_ticket *tickets; /* by item */
    union {
        lk_entry *entries; /* the GPU's: by cell, then arrival */
        lk_box *boxes;     /* the CPU's: by place */
    };
    /* The GPU's: */
    uint32_t *scan_sums;     /* [LK_SCAN_BLOCKS] */
    uint32_t *queue_lengths; /* [LK_QUEUES] */
    uint32_t *queues;        /* [LK_QUEUES, squares]: view << 20 | row << 10 | column */
} lk_bins;

LK_INLINE int lk_square_count(const lk_sphere_scene *scene) {
    return scene->views * lk_ceil_div(scene->width, LK_SQUARE) *
           lk_ceil_div(scene->height, LK_SQUARE);
}

LK_INLINE lk_box lk_square_at(int column, int row) {
    const lk_box square = {(int16_t)(column * LK_SQUARE), (int16_t)(row * LK_SQUARE),
                           (int16_t)((column + 1) * LK_SQUARE - 1),
                           (int16_t)((row + 1) * LK_SQUARE - 1)};
    return square;
}

LK_INLINE lk_view lk_view_of(const lk_spheres_render_args *call, const lk_camera *camera,
                             int view) {
    lk_view seen = {*camera, lk_lens_of(&call->scene, camera), {0.0f, 0.0f}};
    for (int i = 0; call->poses && i < LK_POSE_FLOATS; i++) {
        seen.camera.pose[i / 4][i % 4] = call->poses[view * LK_CAMERA_FLOATS + i];
    }
    return seen;
}

LK_INLINE int lk_level_reach(int level) {
    return 4 << level;
}

/* Cells are as wide as the reach up to 16 pixels, and from 64 a quarter of it: few large spheres
   then miss the tiles that they are tried on, and neighbours in the order share most pixels. */
LK_INLINE int lk_cell_bits(int level) {
    return lk_max(lk_min(level + 2, 4), level);
}

LK_INLINE int lk_cells_across(int pixels, int level) {
    return ((pixels - 1) >> lk_cell_bits(level)) + 1;
}

LK_INLINE int lk_view_cells(const lk_trace *trace) {
    return trace->level_starts[trace->levels];
}

LK_INLINE int lk_cell_at(const lk_sphere_scene *scene, const lk_trace *trace, int view, int level,
                         int column, int row) {
    return view * lk_view_cells(trace) + trace->level_starts[level] +
           row * lk_cells_across(scene->width, level) + column;
}

LK_INLINE bool lk_is_empty(lk_box box) {
    return box.right < box.left;
}

LK_INLINE int lk_level_of(lk_box box) {
    const int reach = lk_max(box.right - box.left, box.bottom - box.top);
    int level = 0;
    while (reach > lk_level_reach(level)) {
        level++;
    }
    return level;
}

/* The box must not be empty. */
LK_INLINE int lk_cell_of(const lk_sphere_scene *scene, const lk_trace *trace, int view,
                         lk_box box) {
    const int level = lk_level_of(box), bits = lk_cell_bits(level);
    return lk_cell_at(scene, trace, view, level, box.left >> bits, box.top >> bits);
}

typedef struct {
    lk_placed placed;
    lk_box box;
} lk_binned;

LK_INLINE lk_binned lk_bin(const lk_sphere_scene *scene, const lk_camera *camera,
                           const lk_lens *lens, int view, int sphere) {
    lk_binned binned;
    binned.placed = lk_place(scene, camera, view, sphere);
    binned.box = lk_box_of(scene, lens, binned.placed, lk_opacity_of(scene, view, sphere));
    return binned;
}

/* Places in the sorted order. */
typedef struct {
    uint32_t begin, end;
} lk_run;

/* Run `number`, of LK_LEVEL_RUNS for each level, for a tile within one square. */
LK_INLINE lk_run lk_tile_run(const lk_sphere_scene *scene, const lk_trace *trace, int view,
                             lk_box tile, int number) {
    const int level = number / LK_LEVEL_RUNS, bits = lk_cell_bits(level);
    const int row = (lk_max(tile.top - lk_level_reach(level), 0) >> bits) + number % LK_LEVEL_RUNS;
    lk_run run = {0, 0};
    if (level < trace->levels && row <= lk_min(tile.bottom, scene->height - 1) >> bits) {
        const uint32_t *starts = &trace->starts[lk_cell_at(scene, trace, view, level, 0, row)];
        run.begin = starts[lk_max(tile.left - lk_level_reach(level), 0) >> bits];
        run.end = starts[(lk_min(tile.right, scene->width - 1) >> bits) + 1];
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

#endif
