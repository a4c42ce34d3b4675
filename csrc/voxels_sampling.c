/* Bindings that sample grids and cubemaps. Each takes (tensors, stream, ...): see _native.pyi. */
#include "voxels_grid.h"

#define POINT_DIMS LK_NAMED("P"), LK_FIXED(3)
#define SAMPLED_DENSITY_DIMS LK_NAMED("P"), LK_FIXED(1)
#define SAMPLED_SH_DIMS LK_NAMED("P"), LK_NAMED("3B")

static PyObject *sample(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { POINTS = LK_GRID_ARGS, VOXELS, DENSITY, SH, COUNT };
    static const lk_arg table[COUNT] = {
        LK_GRID_TABLE(0, LK_OPTIONAL),
        [POINTS] = {"points", F32, {POINT_DIMS}, LK_OPTIONAL},
        [VOXELS] = {"voxels", INT32, {LK_NAMED("P")}, LK_OPTIONAL},
        [DENSITY] = {"out.density", F32, {SAMPLED_DENSITY_DIMS}, LK_OUTPUT},
        [SH] = {"out.sh", F32, {SAMPLED_SH_DIMS}, LK_OUTPUT},
    };
    PyObject *tensors, *stream, *box;
    lk_sample_args job = {.lattice = {{1, 1, 1}}};
    lk_call call = {.name = "sample", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OOO|O&", &tensors, &stream, &box, lk_to_shape, &job.lattice) ||
        lk_begin_grid(&call, &job.grid, tensors, stream, box) < 0 ||
        lk_read_count(&call, DENSITY, &job.items.count) < 0) {
        return NULL;
    }
    const lk_tensor *t = call.tensors;
    job.points = t[POINTS].data;
    job.voxels = t[VOXELS].data;
    job.samples = (lk_rows){t[DENSITY].data, t[SH].data};
    lk_status status;
    LK_WITHOUT_GIL(status = LK_RUN(lk_voxel_sample, &job, call.target));
    return lk_call_end(&call, status);
}

static PyObject *dense(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { OUT = LK_GRID_ARGS, COUNT };
    static const lk_arg table[COUNT] = {
        LK_GRID_TABLE(0, LK_OPTIONAL),
        [OUT] = {"out", F32, {LK_NAMED("X'"), LK_NAMED("Y'"), LK_NAMED("Z'")}, LK_OUTPUT},
    };
    PyObject *tensors, *stream, *box;
    lk_sample_args job = {0};
    lk_call call = {.name = "dense_density", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OOO", &tensors, &stream, &box) ||
        lk_begin_grid(&call, &job.grid, tensors, stream, box) < 0 ||
        lk_read_shape(&call, OUT, 1, &job.lattice) < 0) {
        return NULL;
    }
    job.items.count = lk_volume(job.lattice);
    job.samples.density = call.tensors[OUT].data;
    lk_status status;
    LK_WITHOUT_GIL(status = LK_RUN(lk_voxel_sample_density, &job, call.target));
    return lk_call_end(&call, status);
}

static PyObject *sample_backward(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { POINTS = LK_GRID_ARGS, FROM_DENSITY, FROM_SH, TO_DENSITY, TO_SH, TO_POINTS, COUNT };
    static const lk_arg table[COUNT] = {
        LK_GRID_TABLE(0, LK_OPTIONAL),
        [POINTS] = {"points", F32, {POINT_DIMS}},
        [FROM_DENSITY] = {"the gradient of density", F32, {SAMPLED_DENSITY_DIMS}, LK_OPTIONAL},
        [FROM_SH] = {"the gradient of sh", F32, {SAMPLED_SH_DIMS}, LK_OPTIONAL},
        [TO_DENSITY] = {"out.density", F32, {DENSITY_DIMS}, MAYBE_OUTPUT},
        [TO_SH] = {"out.sh", F32, {SH_DIMS}, MAYBE_OUTPUT},
        [TO_POINTS] = {"out.points", F32, {POINT_DIMS}, MAYBE_OUTPUT},
    };
    PyObject *tensors, *stream, *box;
    int in_order;
    lk_sample_args job = {0};
    lk_call call = {.name = "sample_backward", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OOOp", &tensors, &stream, &box, &in_order) ||
        lk_begin_grid(&call, &job.grid, tensors, stream, box) < 0 ||
        lk_read_count(&call, POINTS, &job.items.count) < 0) {
        return NULL;
    }
    const lk_tensor *t = call.tensors;
    job.items.in_order = in_order;
    job.points = t[POINTS].data;
    job.samples = (lk_rows){t[FROM_DENSITY].data, t[FROM_SH].data};
    job.to_grid = (lk_rows){t[TO_DENSITY].data, t[TO_SH].data};
    job.to_points = t[TO_POINTS].data;
    lk_status status;
    LK_WITHOUT_GIL(status = LK_RUN(lk_voxel_sample_backward, &job, call.target));
    return lk_call_end(&call, status);
}

static PyObject *cubemap(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { FACES, DIRECTIONS, OUT, COUNT };
    static const lk_arg table[COUNT] = {
        [FACES] = {"cubemap", F32, {LK_FIXED(6), LK_NAMED("R"), LK_NAMED("R"), LK_NAMED("C")}},
        [DIRECTIONS] = {"directions", F32, {POINT_DIMS}},
        [OUT] = {"out", F32, {LK_NAMED("P"), LK_NAMED("C")}, LK_OUTPUT},
    };
    PyObject *tensors, *stream;
    int equiangular;
    lk_cubemap_args job = {0};
    lk_call call = {.name = "sample_cubemap", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OOp", &tensors, &stream, &equiangular) ||
        lk_call_begin(&call, tensors, stream) < 0 ||
        lk_read_count(&call, DIRECTIONS, &job.items.count) < 0) {
        return NULL;
    }
    const lk_tensor *t = call.tensors;
    const int64_t side = t[FACES].shape[1], channels = t[FACES].shape[3];
    if (side < 1 || side > LK_MAX_SIDE || channels > LK_MAX_ITEMS) {
        return lk_call_refuse(
            &call, "cubemap must have a side of 1 to %d and at most 2^30 channels", LK_MAX_SIDE);
    }
    job.side = (int)side;
    job.channels = (int)channels;
    job.equiangular = equiangular;
    job.faces = t[FACES].data;
    job.directions = t[DIRECTIONS].data;
    job.out = t[OUT].data;
    lk_status status;
    LK_WITHOUT_GIL(status = LK_RUN(lk_cubemap_sample, &job, call.target));
    return lk_call_end(&call, status);
}

static PyMethodDef functions[] = {
    {"voxels_sample", sample, METH_VARARGS, NULL},
    {"voxels_dense", dense, METH_VARARGS, NULL},
    {"voxels_sample_backward", sample_backward, METH_VARARGS, NULL},
    {"voxels_cubemap", cubemap, METH_VARARGS, NULL},
    {0},
};

int lk_add_voxel_sampling(PyObject *module) {
    return PyModule_AddFunctions(module, functions);
}
