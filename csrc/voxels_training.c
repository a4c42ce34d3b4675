/* Bindings that change a grid. Each takes (tensors, stream, ...): see _native.pyi. */
#include "voxels_grid.h"

#include "voxels/fit.h"

static PyObject *variation(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { CELLS = LK_GRID_ARGS, TO_DENSITY, TO_SH, TOUCHED, COUNT };
    static const lk_arg table[COUNT] = {
        LK_GRID_TABLE(0, LK_OPTIONAL),
        [CELLS] = {"voxels", INT32 | LK_TYPE(LK_INT64), {LK_NAMED("N")}},
        [TO_DENSITY] = {"out.density", F32, {DENSITY_DIMS}, MAYBE_OUTPUT},
        [TO_SH] = {"out.sh", F32, {SH_DIMS}, MAYBE_OUTPUT},
        [TOUCHED] = {"out.touched", FLAGS, {LK_NAMED("M")}, MAYBE_OUTPUT},
    };
    PyObject *tensors, *stream, *box;
    int in_order;
    lk_variation_args job = {0};
    lk_call call = {.name = "total_variation_backward", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OOOffp", &tensors, &stream, &box, &job.density_weight,
                          &job.sh_weight, &in_order) ||
        lk_begin_grid(&call, &job.grid, tensors, stream, box) < 0 ||
        lk_read_count(&call, CELLS, &job.items.count) < 0) {
        return NULL;
    }
    const lk_tensor *t = call.tensors;
    job.items.in_order = in_order;
    job.cells = t[CELLS].data;
    job.wide_cells = t[CELLS].dtype == LK_INT64;
    job.to_grid.density = job.density_weight == 0.0f ? NULL : t[TO_DENSITY].data;
    job.to_grid.sh = job.sh_weight == 0.0f ? NULL : t[TO_SH].data;
    job.touched = t[TOUCHED].data;
    lk_status status;
    LK_WITHOUT_GIL(status = LK_RUN(lk_voxel_variation, &job, call.target));
    return lk_call_end(&call, status);
}

static PyObject *rmsprop(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { VALUES, MOMENTS, GRADIENT, TOUCHED, COUNT };
    static const lk_arg table[COUNT] = {
        [VALUES] = {"values", F32, {LK_NAMED("M"), LK_NAMED("C")}, LK_OUTPUT},
        [MOMENTS] = {"moments", F32, {LK_NAMED("M"), LK_NAMED("C")}, LK_OUTPUT},
        [GRADIENT] = {"gradient", F32, {LK_NAMED("M"), LK_NAMED("C")}, LK_OUTPUT},
        [TOUCHED] = {"touched", FLAGS, {LK_NAMED("M")}},
    };
    PyObject *tensors, *stream;
    lk_rmsprop_args job = {0};
    lk_call call = {.name = "rmsprop", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OOfff", &tensors, &stream, &job.rate, &job.decay, &job.epsilon) ||
        lk_call_begin(&call, tensors, stream) < 0 ||
        lk_read_count(&call, VALUES, &job.items.count) < 0) {
        return NULL;
    }
    const lk_tensor *t = call.tensors;
    if (t[VALUES].shape[1] > LK_MAX_ITEMS) {
        return lk_call_refuse(&call, "values must have at most 2^30 columns");
    }
    job.width = (int)t[VALUES].shape[1];
    job.values = t[VALUES].data;
    job.moments = t[MOMENTS].data;
    job.gradient = t[GRADIENT].data;
    job.touched = t[TOUCHED].data;
    lk_status status;
    LK_WITHOUT_GIL(status = LK_RUN(lk_voxel_rmsprop, &job, call.target));
    return lk_call_end(&call, status);
}

/* From (rays, slices, capacity). */
static int to_sizes(PyObject *object, void *result) {
    lk_voxel_fit_args *job = result;
    if (!PyArg_Parse(object, "(iii)", &job->rays, &job->slices, &job->capacity)) {
        return 0;
    }
    const int largest = lk_max(job->rays, lk_max(job->slices, job->capacity));
    if (job->rays < 1 || job->slices < 0 || job->capacity < 1 || largest > LK_MAX_ITEMS / 4) {
        PyErr_Format(PyExc_ValueError, "fit: rays, slices or records are out of range: %R", object);
        return 0;
    }
    return 1;
}

static int to_method(PyObject *object, void *result) {
    lk_voxel_fit_args *job = result;
    return PyArg_Parse(object, "(pp(ffff)(fff)ff(fff)(fff)(ffff))", &job->stratified, &job->masked,
                       &job->alpha_weight, &job->beta, &job->sparsity, &job->spread, &job->decay,
                       &job->density_epsilon, &job->color_epsilon, &job->growth,
                       &job->density_smoothing, &job->band_rates[0], &job->band_rates[1],
                       &job->band_rates[2], &job->band_decay[0], &job->band_decay[1],
                       &job->band_decay[2], &job->background.radius,
                       &job->background.density_variation, &job->background.color_variation,
                       &job->background.epsilon);
}

static PyObject *fit(PyObject *Py_UNUSED(module), PyObject *args) {
    enum {
        BACKGROUND = LK_GRID_ARGS,
        SHELL_MOMENTS = BACKGROUND + 2,
        TEXELS,
        MOMENTS,
        VOXELS,
        PIXELS,
        CAMERAS,
        IMAGES,
        COUNTS,
        ERRORS,
        WORK,
        COUNT
    };
    static const lk_arg table[COUNT] = {
        LK_GRID_TABLE(LK_OUTPUT, LK_OPTIONAL),
        LK_BACKGROUND_TABLE(BACKGROUND, LK_OPTIONAL, LK_OUTPUT),
        [SHELL_MOMENTS] = {"background_moments", F32, {LAYER_DIMS, LK_FIXED(2)}, MAYBE_OUTPUT},
        [TEXELS] = {"texels", INT32, {LK_NAMED("rows")}, LK_OPTIONAL},
        [MOMENTS] = {"moments", F32, {LK_NAMED("M"), LK_NAMED("moments")}, LK_OUTPUT},
        [VOXELS] = {"voxels", INT32, {LK_NAMED("M")}},
        [PIXELS] = {"pixels", INT32, {LK_NAMED("pixels")}},
        [CAMERAS] = {"cameras",
                     F32,
                     {LK_NAMED("V"), LK_FIXED(sizeof(lk_fit_camera) / sizeof(float))}},
        [IMAGES] = {"images", LK_TYPE(LK_INT64), {LK_NAMED("V"), LK_FIXED(3)}},
        [COUNTS] = {"record_counts", LK_TYPE(LK_INT64), {LK_FIXED(LK_MAX_ROUND)}, LK_OUTPUT},
        [ERRORS] = {"squared_errors", LK_TYPE(LK_FLOAT64), {LK_FIXED(LK_MAX_ROUND)}, LK_OUTPUT},
        [WORK] = {"workspace", BYTES, {LK_NAMED("bytes")}, LK_OUTPUT},
    };
    PyObject *tensors, *stream, *box, *schedule;
    unsigned long long seed, first_ray;
    lk_voxel_fit_args job = {0};
    lk_call call = {.name = "fit", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OOOO&O&O&KKiiO", &tensors, &stream, &box, lk_to_march, &job.march,
                          to_sizes, &job, to_method, &job, &seed, &first_ray, &job.first_step,
                          &job.steps, &schedule) ||
        lk_begin_grid(&call, &job.grid, tensors, stream, box) < 0 ||
        lk_read_background(&call, BACKGROUND, &job.grid.background) < 0 ||
        lk_read_count(&call, IMAGES, &job.image_count) < 0) {
        return NULL;
    }
    const lk_tensor *t = call.tensors;
    const int64_t moments = t[MOMENTS].shape[1];
    job.pixel_count = t[PIXELS].shape[0];
    job.schedule = lk_host_floats(schedule, job.steps, sizeof(lk_voxel_rates) / sizeof(float));
    if (job.grid.basis != LK_MAX_BASIS || !job.image_count || !job.pixel_count ||
        (moments != LK_SHARED_MOMENTS && moments != LK_FIT_COLUMNS) ||
        (uintptr_t)t[MOMENTS].data % 16 || !job.schedule || job.steps > LK_MAX_ROUND ||
        job.first_step < 0 || job.first_step > LK_MAX_ITEMS ||
        !lk_is_workspace(&t[WORK], lk_voxel_fit_bytes(&job))) {
        return lk_call_refuse(&call, "needs rows of nine harmonics, pixels, and moments, a "
                                     "schedule and a workspace to fit");
    }
    job.background.moments = t[SHELL_MOMENTS].data;
    job.background.texels = t[TEXELS].data;
    if (job.grid.background.rows && !(job.background.moments && job.background.texels &&
                                      lk_is_aligned(job.grid.background.data, 16))) {
        return lk_call_refuse(&call, "a background needs aligned data, moments and texels");
    }
    job.seed = seed;
    job.first_ray = first_ray;
    job.moments = t[MOMENTS].data;
    job.moment_count = (int)moments;
    job.voxels = t[VOXELS].data;
    job.pixels = t[PIXELS].data;
    job.cameras = t[CAMERAS].data;
    job.images = t[IMAGES].data;
    job.record_counts = t[COUNTS].data;
    job.squared_errors = t[ERRORS].data;
    job.workspace = t[WORK].data;
    lk_status status;
    LK_WITHOUT_GIL(status = lk_voxel_fit(&job, call.target));
    return lk_call_end(&call, status);
}

static PyObject *fit_workspace(PyObject *Py_UNUSED(module), PyObject *args) {
    lk_voxel_fit_args job = {0};
    if (!PyArg_ParseTuple(args, "O&i(ii)O&", lk_to_shape, &job.grid.shape, &job.grid.rows,
                          &job.grid.background.rows, &job.grid.background.layers, to_sizes, &job)) {
        return NULL;
    }
    return PyLong_FromSize_t(lk_voxel_fit_bytes(&job));
}

static PyMethodDef functions[] = {
    {"voxels_variation", variation, METH_VARARGS, NULL},
    {"voxels_rmsprop", rmsprop, METH_VARARGS, NULL},
    {"voxels_fit", fit, METH_VARARGS, NULL},
    {"voxels_fit_workspace", fit_workspace, METH_VARARGS, NULL},
    {0},
};

int lk_add_voxel_training(PyObject *module) {
    return PyModule_AddIntConstant(module, "MAX_ROUND", LK_MAX_ROUND) < 0 ||
                   PyModule_AddIntConstant(module, "IGNORED_PIXEL", LK_IGNORED_PIXEL) < 0
               ? -1
               : PyModule_AddFunctions(module, functions);
}
