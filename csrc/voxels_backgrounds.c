/* Bindings for a background alone. Each takes (tensors, stream, ...): see _native.pyi. */
#include "voxels_grid.h"

enum { BACKGROUND, BACKGROUND_ARGS = 2 };

static PyObject *variation(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { CELLS = BACKGROUND_ARGS, OUT, COUNT };
    static const lk_arg table[COUNT] = {
        LK_BACKGROUND_TABLE(BACKGROUND, 0, 0),
        [CELLS] = {"cells", INT32 | LK_TYPE(LK_INT64), {LK_NAMED("N")}},
        [OUT] = {"out.background", F32, {LAYER_DIMS, LK_FIXED(4)}, LK_OUTPUT},
    };
    PyObject *tensors, *stream;
    int in_order;
    lk_background_variation_args job = {0};
    lk_call call = {.name = "background_variation_backward", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OOffp", &tensors, &stream, &job.color_weight, &job.density_weight,
                          &in_order) ||
        lk_call_begin(&call, tensors, stream) < 0 ||
        lk_read_background(&call, BACKGROUND, &job.background) < 0 ||
        lk_read_count(&call, CELLS, &job.items.count) < 0) {
        return NULL;
    }
    const lk_tensor *t = call.tensors;
    job.items.in_order = in_order;
    job.cells = t[CELLS].data;
    job.wide_cells = t[CELLS].dtype == LK_INT64;
    job.to_data = t[OUT].data;
    lk_status status;
    LK_WITHOUT_GIL(status = LK_RUN(lk_background_variation, &job, call.target));
    return lk_call_end(&call, status);
}

/* With no outputs, it only checks the background. */
static PyObject *sample(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { TEXELS = BACKGROUND_ARGS, DATA, PEAKS, LINKS, BESIDE, COUNT };
    static const lk_arg table[COUNT] = {
        LK_BACKGROUND_TABLE(BACKGROUND, 0, 0),
        [TEXELS] = {"texels", INT32, {LK_NAMED("N")}, LK_OPTIONAL},
        [DATA] = {"data", F32, {LK_NAMED("N"), LK_NAMED("layers"), LK_FIXED(4)}, MAYBE_OUTPUT},
        [PEAKS] = {"peaks", F32, {LK_NAMED("N")}, MAYBE_OUTPUT},
        [LINKS] = {"links", INT32, {LK_NAMED("2R'"), LK_NAMED("R'")}, MAYBE_OUTPUT},
        [BESIDE] = {"density", F32, {DENSITY_DIMS}, LK_OPTIONAL}, /* for its device alone */
    };
    PyObject *tensors, *stream;
    lk_background_sample_args job = {0};
    lk_call call = {.args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OOs", &tensors, &stream, &call.name) ||
        lk_call_begin(&call, tensors, stream) < 0 ||
        lk_read_background(&call, BACKGROUND, &job.background) < 0) {
        return NULL;
    }
    const lk_tensor *t = call.tensors;
    const int output = t[DATA].object ? DATA : PEAKS;
    if (t[output].object && lk_read_count(&call, output, &job.items.count) < 0) {
        return NULL;
    }
    const int64_t *sides = t[LINKS].object ? t[LINKS].shape : t[BACKGROUND].shape;
    if (sides[1] < 1 || sides[1] > LK_MAX_BACKGROUND_SIDE || sides[0] != 2 * sides[1]) {
        return lk_call_refuse(&call, "the new links must be [2R, R]");
    }
    job.side = (int)sides[1];
    job.links = t[LINKS].data;
    job.texels = t[TEXELS].data;
    job.data = t[DATA].data;
    job.peaks = t[PEAKS].data;
    lk_status status;
    LK_WITHOUT_GIL(status = LK_RUN(lk_background_sample, &job, call.target));
    return lk_call_end(&call, status);
}

static PyMethodDef functions[] = {
    {"voxels_background_variation", variation, METH_VARARGS, NULL},
    {"voxels_background_sample", sample, METH_VARARGS, NULL},
    {0},
};

int lk_add_voxel_backgrounds(PyObject *module) {
    return PyModule_AddFunctions(module, functions);
}
