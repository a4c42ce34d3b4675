/* Bindings of the kernels on whole volumes. Each takes (tensors, stream, ...): see _native.pyi. */
#include "voxels_grid.h"

static PyObject *dilate(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { MASK, OUT, COUNT };
    static const lk_arg table[COUNT] = {
        [MASK] = {"mask", FLAGS, {VOLUME_DIMS}},
        [OUT] = {"out", FLAGS, {VOLUME_DIMS}, LK_OUTPUT},
    };
    PyObject *tensors, *stream;
    lk_dilate_args job;
    lk_call call = {.name = "dilate", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OO", &tensors, &stream) ||
        lk_call_begin(&call, tensors, stream) < 0 ||
        lk_read_shape(&call, MASK, 0, &job.shape) < 0) {
        return NULL;
    }
    job.mask = call.tensors[MASK].data;
    job.out = call.tensors[OUT].data;
    lk_status status = LK_OK;
    if (lk_volume(job.shape) > 0) {
        LK_WITHOUT_GIL(status = LK_RUN(lk_voxel_dilate, &job, call.target));
    }
    return lk_call_end(&call, status);
}

static PyObject *codes(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { LINKS, OUT, WORKSPACE, COUNT };
    static const lk_arg table[COUNT] = {
        [LINKS] = {"links", INT32, {VOLUME_DIMS}},
        [OUT] = {"out", INT32, {VOLUME_DIMS}, LK_OUTPUT | LK_IN_PLACE},
        [WORKSPACE] = {"workspace", BYTES, {LK_NAMED("bytes")}, LK_OUTPUT},
    };
    PyObject *tensors, *stream;
    int exact;
    if (!PyArg_ParseTuple(args, "OOp", &tensors, &stream, &exact)) {
        return NULL;
    }
    lk_codes_args job;
    lk_call call = {.name = exact ? "distance_codes" : "skip_codes", .args = table, .count = COUNT};
    if (lk_call_begin(&call, tensors, stream) < 0 ||
        lk_read_shape(&call, LINKS, 0, &job.shape) < 0) {
        return NULL;
    }
    if (lk_volume(job.shape) == 0) {
        return lk_call_end(&call, LK_OK);
    }
    const size_t bytes = (exact ? lk_distance_codes_bytes : lk_skip_codes_bytes)(job.shape);
    if (!lk_is_workspace(&call.tensors[WORKSPACE], bytes)) {
        return lk_call_refuse(&call, "the workspace does not fit the links");
    }
    job.links = call.tensors[LINKS].data;
    job.out = call.tensors[OUT].data;
    job.workspace = call.tensors[WORKSPACE].data;
    lk_status status;
    LK_WITHOUT_GIL(status = exact ? LK_RUN(lk_distance_codes, &job, call.target)
                                  : lk_skip_codes(&job, call.target));
    return lk_call_end(&call, status);
}

static PyObject *occupancy(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { LINKS, DENSITY, OUT, WORKSPACE, COUNT };
    static const lk_arg table[COUNT] = {
        [LINKS] = {"links", INT32, {VOLUME_DIMS}, LK_OPTIONAL},
        [DENSITY] = {"density", F32, {VOLUME_DIMS}, LK_OPTIONAL},
        [OUT] = {"occupancy", BYTES, {LK_NAMED("occupancy")}, LK_OUTPUT},
        [WORKSPACE] = {"workspace", BYTES, {LK_NAMED("bytes")}, LK_OUTPUT},
    };
    PyObject *tensors, *stream;
    lk_grid grid = {0};
    lk_call call = {.args = table, .count = COUNT};
    const lk_tensor *t = call.tensors;
    if (!PyArg_ParseTuple(args, "OOs", &tensors, &stream, &call.name) ||
        lk_call_begin(&call, tensors, stream) < 0 ||
        lk_read_shape(&call, t[LINKS].object ? LINKS : DENSITY, 2, &grid.shape) < 0) {
        return NULL;
    }
    grid.links = t[LINKS].data;
    grid.values.density = grid.links ? NULL : t[DENSITY].data;
    if (!lk_is_workspace(&t[OUT], lk_place_occupancy(grid.shape, t[OUT].data, &grid.occupancy)) ||
        !lk_is_workspace(&t[WORKSPACE], lk_find_occupancy_bytes(grid.shape))) {
        return lk_call_refuse(&call, "the occupancy or the workspace does not fit the volume");
    }
    lk_status status;
    LK_WITHOUT_GIL(status = lk_find_occupancy(&grid, t[WORKSPACE].data, call.target));
    return lk_call_end(&call, status);
}

static PyObject *workspaces(PyObject *Py_UNUSED(module), PyObject *sides) {
    lk_shape shape;
    if (!lk_to_shape(sides, &shape)) {
        return NULL;
    }
    return Py_BuildValue("nnnn", (Py_ssize_t)lk_skip_codes_bytes(shape),
                         (Py_ssize_t)lk_distance_codes_bytes(shape),
                         (Py_ssize_t)lk_place_occupancy(shape, NULL, &(lk_occupancy){0}),
                         (Py_ssize_t)lk_find_occupancy_bytes(shape));
}

/* Runs whichever of the numbering kernels the tensors that are present call for. */
static PyObject *number(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { SCORES, MASK, RUNS, LINKS, COUNT };
    static const lk_arg table[COUNT] = {
        [SCORES] = {"scores", F32, {VOLUME_DIMS}, LK_OPTIONAL},
        [MASK] = {"mask", FLAGS, {VOLUME_DIMS}, LK_OUTPUT},
        [RUNS] = {"runs", INT32, {LK_NAMED("runs")}, LK_OUTPUT},
        [LINKS] = {"links", INT32, {VOLUME_DIMS}, MAYBE_OUTPUT},
    };
    PyObject *tensors, *stream;
    lk_numbering_args job = {0};
    lk_shape shape;
    lk_call call = {.name = "resample", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OO|f", &tensors, &stream, &job.threshold) ||
        lk_call_begin(&call, tensors, stream) < 0 || lk_read_shape(&call, MASK, 1, &shape) < 0) {
        return NULL;
    }
    const lk_tensor *t = call.tensors;
    job.items.count = job.volume = lk_volume(shape);
    const int runs = (job.volume - 1) / LK_RUN_VOXELS + 1;
    if (t[RUNS].shape[0] != runs) {
        return lk_call_refuse(&call, "the runs do not fit the mask");
    }
    job.scores = t[SCORES].data;
    job.mask = t[MASK].data;
    job.runs = t[RUNS].data;
    job.links = t[LINKS].data;
    lk_status status = LK_OK;
    if (job.scores) {
        LK_WITHOUT_GIL(status = LK_RUN(lk_voxel_select, &job, call.target));
    }
    job.items.count = runs;
    if (status == LK_OK) {
        LK_WITHOUT_GIL(status = job.links ? LK_RUN(lk_voxel_number, &job, call.target)
                                          : LK_RUN(lk_voxel_count, &job, call.target));
    }
    return lk_call_end(&call, status);
}

static PyObject *list(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { LINKS, VOXELS, COUNT };
    static const lk_arg table[COUNT] = {
        [LINKS] = {"links", INT32, {VOLUME_DIMS}},
        [VOXELS] = {"voxels", INT32, {LK_NAMED("M")}, LK_OUTPUT},
    };
    PyObject *tensors, *stream;
    lk_numbering_args job = {0};
    lk_shape shape;
    lk_call call = {.name = "Grid", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OO", &tensors, &stream) ||
        lk_call_begin(&call, tensors, stream) < 0 || lk_read_shape(&call, LINKS, 1, &shape) < 0 ||
        lk_read_count(&call, VOXELS, &job.rows) < 0) {
        return NULL;
    }
    job.items.count = lk_volume(shape);
    job.links = call.tensors[LINKS].data;
    job.voxels = call.tensors[VOXELS].data;
    lk_status status;
    LK_WITHOUT_GIL(status = LK_RUN(lk_voxel_list, &job, call.target));
    return lk_call_end(&call, status);
}

static PyObject *check(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { STRAY = LK_GRID_ARGS, COUNT };
    static const lk_arg table[COUNT] = {LK_GRID_TABLE(0, LK_OPTIONAL),
                                        [STRAY] = {"stray", INT32, {LK_FIXED(1)}, LK_OUTPUT}};
    PyObject *tensors, *stream, *box;
    lk_grid grid;
    lk_call call = {.name = "Grid", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OOO", &tensors, &stream, &box) ||
        lk_begin_grid(&call, &grid, tensors, stream, box) < 0) {
        return NULL;
    }
    const lk_numbering_args job = {.items = {lk_volume(grid.shape)},
                                   .rows = grid.rows,
                                   .links = call.tensors[LK_LINKS].data,
                                   .stray = call.tensors[STRAY].data};
    lk_status status = lk_zero(job.stray, sizeof *job.stray, call.target);
    if (status == LK_OK) {
        LK_WITHOUT_GIL(status = LK_RUN(lk_voxel_check, &job, call.target));
    }
    return lk_call_end(&call, status);
}

static PyMethodDef functions[] = {
    {"voxels_dilate", dilate, METH_VARARGS, NULL},
    {"voxels_codes", codes, METH_VARARGS, NULL},
    {"voxels_occupancy", occupancy, METH_VARARGS, NULL},
    {"voxels_workspaces", workspaces, METH_O, NULL},
    {"voxels_number", number, METH_VARARGS, NULL},
    {"voxels_list", list, METH_VARARGS, NULL},
    {"voxels_check", check, METH_VARARGS, NULL},
    {0},
};

int lk_add_voxel_volumes(PyObject *module) {
    return PyModule_AddIntConstant(module, "RUN_VOXELS", LK_RUN_VOXELS) < 0
               ? -1
               : PyModule_AddFunctions(module, functions);
}
