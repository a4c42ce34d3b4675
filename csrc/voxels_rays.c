/* Bindings that march rays. Each takes (tensors, stream, box, march, ...): see _native.pyi. */
#include "voxels_grid.h"

#define PIXEL_DIMS LK_NAMED("B"), LK_NAMED("H"), LK_NAMED("W")
#define RAY_DIMS LK_NAMED("Q")
#define VECTOR_DIMS LK_NAMED("Q"), LK_FIXED(3)

/* From (16 floats as in lk_camera, width, height, orthographic, lens, ndc). */
static int to_view(PyObject *object, void *result) {
    lk_view *view = result;
    lk_lens *lens = &view->lens;
    PyObject *floats;
    if (!PyArg_Parse(object, "(Oiip(fffffff)(ff))", &floats, &view->width, &view->height,
                     &view->orthographic, &lens->k1, &lens->k2, &lens->p1, &lens->p2, &lens->k3,
                     &lens->k4, &lens->fisheye, &view->ndc[0], &view->ndc[1])) {
        return 0;
    }
    const void *camera = lk_host_floats(floats, 1, LK_CAMERA_FLOATS);
    if (!camera || lk_min(view->width, view->height) < 1 ||
        lk_max(view->width, view->height) > LK_MAX_SIDE) {
        PyErr_SetString(PyExc_ValueError, "a view needs 16 floats and a size within the limit");
        return 0;
    }
    memcpy(&view->camera, camera, sizeof view->camera);
    return 1;
}

enum { BACKGROUND = LK_GRID_ARGS, SCENE_ARGS = BACKGROUND + 2 };

#define SCENE_TABLE LK_GRID_TABLE(0, 0), LK_BACKGROUND_TABLE(BACKGROUND, LK_OPTIONAL, 0)

/* Renders one view, into image number `index` of the outputs. */
static PyObject *frame(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { COLOR = SCENE_ARGS, DEPTH, ALPHA, COUNT };
    static const lk_arg table[COUNT] = {
        SCENE_TABLE,
        [COLOR] = {"out", F32, {PIXEL_DIMS, LK_FIXED(3)}, LK_OUTPUT | LK_BATCHED},
        [DEPTH] = {"out.depth", F32, {PIXEL_DIMS}, LK_OUTPUT | LK_BATCHED},
        [ALPHA] = {"out.alpha", F32, {PIXEL_DIMS}, LK_OUTPUT | LK_BATCHED},
    };
    PyObject *tensors, *stream, *box;
    int index, views;
    lk_frame_args job = {0};
    lk_call call = {.name = "render", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OOOO&O&ii", &tensors, &stream, &box, lk_to_march, &job.march,
                          to_view, &job.view, &index, &views)) {
        return NULL;
    }
    lk_name_size(&call.sizes, "B", views, "camera");
    lk_name_size(&call.sizes, "H", job.view.height, "camera");
    lk_name_size(&call.sizes, "W", job.view.width, "camera");
    if (lk_begin_grid(&call, &job.grid, tensors, stream, box) < 0 ||
        lk_read_background(&call, BACKGROUND, &job.grid.background) < 0) {
        return NULL;
    }
    const lk_tensor *t = call.tensors;
    if (index < 0 || index >= views || t[COLOR].shape[0] != views || t[DEPTH].shape[0] != views ||
        t[ALPHA].shape[0] != views) {
        return lk_call_refuse(&call, "out needs a first axis for its %d views", views);
    }
    const int64_t first = (int64_t)index * job.view.width * job.view.height;
    job.out = (lk_results){(float *)t[COLOR].data + 3 * first, (float *)t[DEPTH].data + first,
                           (float *)t[ALPHA].data + first};
    lk_status status;
    LK_WITHOUT_GIL(status = lk_render_frame(&job, call.target));
    return lk_call_end(&call, status);
}

static PyObject *weights(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { DENSITY, OCCUPANCY, OUT, COUNT };
    static const lk_arg table[COUNT] = {
        [DENSITY] = {"density", F32, {VOLUME_DIMS}},
        [OCCUPANCY] = {"occupancy", BYTES, {LK_NAMED("occupancy")}},
        [OUT] = {"out", F32, {VOLUME_DIMS}, LK_OUTPUT},
    };
    PyObject *tensors, *stream, *box;
    lk_frame_args job = {0};
    lk_grid *grid = &job.grid;
    lk_call call = {.name = "max_weights", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OOOO&O&", &tensors, &stream, &box, lk_to_march, &job.march,
                          to_view, &job.view) ||
        lk_call_begin(&call, tensors, stream) < 0 ||
        lk_read_shape(&call, DENSITY, 2, &grid->shape) < 0 || lk_read_box(&call, box, grid) < 0) {
        return NULL;
    }
    const lk_tensor *t = call.tensors;
    if (!lk_is_workspace(&t[OCCUPANCY],
                         lk_place_occupancy(grid->shape, t[OCCUPANCY].data, &grid->occupancy))) {
        return lk_call_refuse(&call, "occupancy does not fit the density");
    }
    grid->values.density = t[DENSITY].data;
    job.weights = t[OUT].data;
    lk_status status;
    LK_WITHOUT_GIL(status = LK_RUN(lk_voxel_weights, &job, call.target));
    return lk_call_end(&call, status);
}

enum { ORIGINS = SCENE_ARGS, DIRECTIONS, RAY_COLOR, RAY_DEPTH, RAY_ALPHA, RAY_ARGS };

#define RAY_TABLE(prefix, result_flags)                                                            \
    SCENE_TABLE, [ORIGINS] = {"origins", F32, {VECTOR_DIMS}},                                      \
                 [DIRECTIONS] = {"directions", F32, {VECTOR_DIMS}},                                \
                 [RAY_COLOR] = {prefix ".color", F32, {VECTOR_DIMS}, result_flags},                \
                 [RAY_DEPTH] = {prefix ".depth", F32, {RAY_DIMS}, result_flags},                   \
                 [RAY_ALPHA] = {prefix ".alpha", F32, {RAY_DIMS}, result_flags}

static int begin_rays(lk_call *call, lk_rays_args *job, PyObject *tensors, PyObject *stream,
                      PyObject *box) {
    if (lk_begin_grid(call, &job->grid, tensors, stream, box) < 0 ||
        lk_read_background(call, BACKGROUND, &job->grid.background) < 0 ||
        lk_read_count(call, ORIGINS, &job->count) < 0) {
        return -1;
    }
    const lk_tensor *t = call->tensors;
    job->origins = t[ORIGINS].data;
    job->directions = t[DIRECTIONS].data;
    job->results = (lk_results){t[RAY_COLOR].data, t[RAY_DEPTH].data, t[RAY_ALPHA].data};
    return 0;
}

static PyObject *rays(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { SPARSITY = RAY_ARGS, COUNT };
    static const lk_arg table[COUNT] = {
        RAY_TABLE("out", LK_OUTPUT),
        [SPARSITY] = {"out.sparsity", F32, {RAY_DIMS}, MAYBE_OUTPUT},
    };
    PyObject *tensors, *stream, *box;
    lk_rays_args job = {0};
    lk_call call = {.name = "render_rays", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OOOO&", &tensors, &stream, &box, lk_to_march, &job.march) ||
        begin_rays(&call, &job, tensors, stream, box) < 0) {
        return NULL;
    }
    job.results.sparsity = call.tensors[SPARSITY].data;
    lk_status status;
    LK_WITHOUT_GIL(status = lk_render_rays(&job, call.target));
    return lk_call_end(&call, status);
}

static PyObject *rays_backward(PyObject *Py_UNUSED(module), PyObject *args) {
    enum {
        FROM_COLOR = RAY_ARGS,
        FROM_DEPTH,
        FROM_ALPHA,
        FROM_SPARSITY,
        TARGET,
        TO_DENSITY,
        TO_SH,
        TOUCHED,
        TO_ORIGINS,
        TO_DIRECTIONS,
        TO_BACKGROUND,
        COUNT
    };
    static const lk_arg table[COUNT] = {
        RAY_TABLE("rendering", 0),
        [FROM_COLOR] = {"the gradient of color", F32, {VECTOR_DIMS}, LK_OPTIONAL},
        [FROM_DEPTH] = {"the gradient of depth", F32, {RAY_DIMS}, LK_OPTIONAL},
        [FROM_ALPHA] = {"the gradient of alpha", F32, {RAY_DIMS}, LK_OPTIONAL},
        [FROM_SPARSITY] = {"the gradient of sparsity", F32, {RAY_DIMS}, LK_OPTIONAL},
        [TARGET] = {"target", F32, {VECTOR_DIMS}, LK_OPTIONAL},
        [TO_DENSITY] = {"out.density", F32, {DENSITY_DIMS}, MAYBE_OUTPUT},
        [TO_SH] = {"out.sh", F32, {SH_DIMS}, MAYBE_OUTPUT},
        [TOUCHED] = {"out.touched", FLAGS, {LK_NAMED("M")}, MAYBE_OUTPUT},
        [TO_ORIGINS] = {"out.origins", F32, {VECTOR_DIMS}, MAYBE_OUTPUT},
        [TO_DIRECTIONS] = {"out.directions", F32, {VECTOR_DIMS}, MAYBE_OUTPUT},
        [TO_BACKGROUND] = {"out.background", F32, {LAYER_DIMS, LK_FIXED(4)}, MAYBE_OUTPUT},
    };
    PyObject *tensors, *stream, *box;
    int in_order;
    lk_rays_args job = {0};
    lk_call call = {.name = "render_rays_backward", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OOOO&ffp", &tensors, &stream, &box, lk_to_march, &job.march,
                          &job.beta, &job.sparsity, &in_order) ||
        begin_rays(&call, &job, tensors, stream, box) < 0) {
        return NULL;
    }
    const lk_tensor *t = call.tensors;
    if (!t[TO_ORIGINS].object != !t[TO_DIRECTIONS].object) {
        return lk_call_refuse(&call, "out.origins and out.directions must be given together");
    }
    job.in_order = in_order;
    job.from = (lk_results){t[FROM_COLOR].data, t[FROM_DEPTH].data, t[FROM_ALPHA].data,
                            t[FROM_SPARSITY].data};
    job.target = t[TARGET].data;
    job.to_grid = (lk_rows){t[TO_DENSITY].data, t[TO_SH].data};
    job.to_background = t[TO_BACKGROUND].data;
    job.touched = t[TOUCHED].data;
    job.to_origins = t[TO_ORIGINS].data;
    job.to_directions = t[TO_DIRECTIONS].data;
    lk_status status;
    LK_WITHOUT_GIL(status = lk_render_rays_backward(&job, call.target));
    return lk_call_end(&call, status);
}

static PyMethodDef functions[] = {
    {"voxels_frame", frame, METH_VARARGS, NULL},
    {"voxels_weights", weights, METH_VARARGS, NULL},
    {"voxels_rays", rays, METH_VARARGS, NULL},
    {"voxels_rays_backward", rays_backward, METH_VARARGS, NULL},
    {0},
};

int lk_add_voxel_rays(PyObject *module) {
    return PyModule_AddFunctions(module, functions);
}
