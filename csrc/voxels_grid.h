/* What the voxel bindings share: the tensors and settings that describe a grid. */
#ifndef LK_VOXELS_GRID_H
#define LK_VOXELS_GRID_H

#include "call.h"
#include "voxels/voxels.h"

#define FLAGS (LK_TYPE(LK_BOOL) | LK_TYPE(LK_UINT8))
#define MAYBE_OUTPUT (LK_OUTPUT | LK_OPTIONAL)
#define VOLUME_DIMS LK_NAMED("X"), LK_NAMED("Y"), LK_NAMED("Z")
#define DENSITY_DIMS LK_NAMED("M"), LK_FIXED(1)
#define SH_DIMS LK_NAMED("M"), LK_NAMED("3B")

/* A grid's tensors come first in a table. */
enum { LK_LINKS, LK_DENSITY, LK_SH, LK_OCCUPANCY, LK_GRID_ARGS };

#define LK_GRID_TABLE(value_flags, occupancy_flags)                                                \
    [LK_LINKS] = {"links", INT32, {VOLUME_DIMS}},                                                  \
    [LK_DENSITY] = {"density", F32, {DENSITY_DIMS}, value_flags},                                  \
    [LK_SH] = {"sh", F32, {SH_DIMS}, value_flags},                                                 \
    [LK_OCCUPANCY] = {"occupancy", BYTES, {LK_NAMED("occupancy")}, occupancy_flags}

/* A background's two tensors, at `first` and after it. */
#define LAYER_DIMS LK_NAMED("rows"), LK_NAMED("layers")
#define LK_BACKGROUND_TABLE(first, flags, data_flags)                                              \
    [first] = {"background.links", INT32, {LK_NAMED("2R"), LK_NAMED("R")}, flags},                 \
    [(first) + 1] = {"background.data", F32, {LAYER_DIMS, LK_FIXED(4)}, (flags) | (data_flags)}

/* Items of a call, rows included, stay far enough below 2^31 that rounding up cannot overflow. */
enum { LK_MAX_ITEMS = 1 << 30 };

/* The functions below return -1 with an exception set. Those that take a call abandon it. */

/* From the first three axes of tensor `index`, each of which must be at least `least`. */
int lk_read_shape(lk_call *call, int index, int least, lk_shape *shape);
bool lk_is_shape(const int64_t sides[3], int least);
int lk_read_count(lk_call *call, int index, int *count);

/* Sets the box, once the shape is known, from (center, radius), which may be followed by the
   frustum and the background's frame: see `placement_of` in voxels/field.py. */
int lk_read_box(lk_call *call, PyObject *box, lk_grid *grid);

/* lk_call_begin for a table that starts with LK_GRID_TABLE. */
int lk_begin_grid(lk_call *call, lk_grid *grid, PyObject *tensors, PyObject *stream, PyObject *box);

/* From the tensors of LK_BACKGROUND_TABLE, which may be absent. It leaves the frame alone. */
int lk_read_background(lk_call *call, int first, lk_background *background);

/* Converters for "O&", which return 0 on failure. */
int lk_to_shape(PyObject *sides, void *shape);
int lk_to_march(PyObject *options, void *march);

#endif
