/* Reading a scene of spheres, which every binding of that family begins with. */
#ifndef LK_SPHERES_SCENE_H
#define LK_SPHERES_SCENE_H

#include "call.h"

#include "spheres/spheres.h"

#define LK_SPHERE_DIMS LK_NAMED("B"), LK_NAMED("N")

enum { LK_CENTERS, LK_RADII, LK_FEATURES, LK_OPACITY, LK_BACKGROUND, LK_SCENE_ARGS };

#define LK_SCENE_TABLE                                                                             \
    [LK_CENTERS] = {"centers", F32, {LK_SPHERE_DIMS, LK_FIXED(3)}, LK_BATCHED | LK_STRIDED},       \
    [LK_RADII] = {"radii", F32, {LK_SPHERE_DIMS}, LK_BATCHED | LK_STRIDED},                        \
    [LK_FEATURES] = {"features", F32, {LK_SPHERE_DIMS, LK_NAMED("K")}, LK_BATCHED | LK_STRIDED},   \
    [LK_OPACITY] = {"opacity", F32, {LK_SPHERE_DIMS}, LK_BATCHED | LK_STRIDED | LK_OPTIONAL},      \
    [LK_BACKGROUND] = {"background",                                                               \
                       F32,                                                                        \
                       {LK_NAMED("B"), LK_NAMED("H"), LK_NAMED("W"), LK_NAMED("K")},               \
                       LK_BROADCAST | LK_STRIDED | LK_OPTIONAL}

/* These return -1 with an exception set. `settings` is a lightkiln.spheres.pipeline.Settings. */
int lk_read_settings(lk_sphere_scene *scene, PyObject *settings);
int lk_set_sphere_counts(lk_sphere_scene *scene, int64_t count, int64_t channels);

/* lk_call_begin for a table that starts with LK_SCENE_TABLE. */
int lk_begin_scene(lk_call *call, lk_sphere_scene *scene, PyObject *tensors, PyObject *stream,
                   PyObject *settings);

lk_per_sphere lk_per_sphere_of(const lk_tensor *tensor);
lk_per_pixel lk_per_pixel_of(const lk_tensor *tensor);

#endif
