#include "voxels_grid.h"

bool lk_is_shape(const int64_t sides[3], int least) {
    bool fits = true;
    for (int a = 0; a < 3; a++) {
        fits &= sides[a] >= least && sides[a] <= LK_MAX_SIDE;
    }
    return fits && sides[0] * sides[1] * sides[2] <= INT32_MAX;
}

int lk_read_shape(lk_call *call, int index, int least, lk_shape *shape) {
    const int64_t *sides = call->tensors[index].shape;
    if (!lk_is_shape(sides, least)) {
        lk_call_refuse(call,
                       "%s must have sides of %d to %d and fewer than 2^31 voxels, "
                       "got [%lld, %lld, %lld]",
                       call->args[index].name, least, LK_MAX_SIDE, (long long)sides[0],
                       (long long)sides[1], (long long)sides[2]);
        return -1;
    }
    *shape = (lk_shape){{(int)sides[0], (int)sides[1], (int)sides[2]}};
    return 0;
}

int lk_read_count(lk_call *call, int index, int *count) {
    const int64_t length = call->tensors[index].shape[0];
    if (length > LK_MAX_ITEMS) {
        lk_call_refuse(call, "%s must have at most 2^30 rows, got %lld", call->args[index].name,
                       (long long)length);
        return -1;
    }
    *count = (int)length;
    return 0;
}

/* From None, or the origin and then the inverse's rows. */
static int to_placement(PyObject *object, void *result) {
    float *o = ((lk_placement *)result)->origin, (*m)[3] = ((lk_placement *)result)->inverse;
    return object == Py_None ||
           PyArg_Parse(object, "(ffffffffffff)", &o[0], &o[1], &o[2], &m[0][0], &m[0][1], &m[0][2],
                       &m[1][0], &m[1][1], &m[1][2], &m[2][0], &m[2][1], &m[2][2]);
}

int lk_read_box(lk_call *call, PyObject *box, lk_grid *grid) {
    float *center = grid->center;
    double radius[3];
    if (!PyArg_ParseTuple(box, "(fff)(ddd)|(ff)O&O&", &center[0], &center[1], &center[2],
                          &radius[0], &radius[1], &radius[2], &grid->frustum.ndc[0],
                          &grid->frustum.ndc[1], to_placement, &grid->frustum.frame, to_placement,
                          &grid->background.frame)) {
        lk_call_abandon(call);
        return -1;
    }
    for (int a = 0; a < 3; a++) {
        grid->scale[a] = (float)(grid->shape.side[a] / (2 * radius[a]));
    }
    return 0;
}

int lk_begin_grid(lk_call *call, lk_grid *grid, PyObject *tensors, PyObject *stream,
                  PyObject *box) {
    if (lk_call_begin(call, tensors, stream) < 0 ||
        lk_read_shape(call, LK_LINKS, 2, &grid->shape) < 0 ||
        lk_read_count(call, LK_DENSITY, &grid->rows) < 0 || lk_read_box(call, box, grid) < 0) {
        return -1;
    }
    const lk_tensor *t = call->tensors;
    const int64_t width = t[LK_SH].shape[1];
    if (width != 3 && width != 12 && width != 27) {
        lk_call_refuse(call, "sh must have 3, 12 or 27 columns, got %lld", (long long)width);
        return -1;
    }
    grid->basis = (int)width / 3;
    grid->links = t[LK_LINKS].data;
    grid->values = (lk_rows){t[LK_DENSITY].data, t[LK_SH].data};
    const size_t bytes = lk_place_occupancy(grid->shape, t[LK_OCCUPANCY].data, &grid->occupancy);
    if (t[LK_OCCUPANCY].object && !lk_is_workspace(&t[LK_OCCUPANCY], bytes)) {
        lk_call_refuse(call, "occupancy does not fit the links");
        return -1;
    }
    return 0;
}

int lk_read_background(lk_call *call, int first, lk_background *background) {
    const lk_tensor *links = &call->tensors[first], *data = links + 1;
    if (!links->object && !data->object) {
        return 0;
    }
    if (!links->object || !data->object) {
        lk_call_refuse(call, "a background needs both links and data");
        return -1;
    }
    const int64_t side = links->shape[1], rows = data->shape[0], layers = data->shape[1];
    if (side < 1 || side > LK_MAX_BACKGROUND_SIDE || links->shape[0] != 2 * side) {
        lk_call_refuse(call,
                       "background.links must be [2R, R] with R from 1 to %d, got [%lld, %lld]",
                       LK_MAX_BACKGROUND_SIDE, (long long)links->shape[0], (long long)side);
        return -1;
    }
    if (layers < 2 || layers > LK_MAX_LAYERS || rows > INT32_MAX / layers) {
        lk_call_refuse(call,
                       "background.data must have 2 to %d layers, and fewer than 2^31 in all its "
                       "rows, got [%lld, %lld, 4]",
                       LK_MAX_LAYERS, (long long)rows, (long long)layers);
        return -1;
    }
    *background = (lk_background){links->data, data->data,  (int)side,
                                  (int)rows,   (int)layers, background->frame};
    return 0;
}

int lk_to_shape(PyObject *sides, void *shape) {
    long long x, y, z;
    if (!PyArg_Parse(sides, "(LLL)", &x, &y, &z)) {
        return 0;
    }
    if (!lk_is_shape((int64_t[]){x, y, z}, 1)) {
        PyErr_Format(PyExc_ValueError,
                     "a grid must have sides of 1 to %d and fewer than 2^31 voxels, got %R",
                     LK_MAX_SIDE, sides);
        return 0;
    }
    *(lk_shape *)shape = (lk_shape){{(int)x, (int)y, (int)z}};
    return 1;
}

int lk_to_march(PyObject *options, void *march) {
    lk_march *m = march;
    return PyArg_Parse(options, "(ffff(fff)p)", &m->step_size, &m->sigma_threshold,
                       &m->stop_threshold, &m->near_clip, &m->background[0], &m->background[1],
                       &m->background[2], &m->last_sample_opaque);
}
