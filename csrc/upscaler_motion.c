/* Bindings of the upscaler's motion kernels. Each takes (tensors, stream, ...): see _native.pyi. */
#include "call.h"

#include "upscaler/motion.h"

#define RENDER_DIMS LK_NAMED("H"), LK_NAMED("W")

/* Counts the pixels of the call's first tensor, or else refuses and releases the call. */
static bool count_pixels(lk_call *call, lk_items *items) {
    const int64_t *shape = call->tensors[0].shape;
    int count = 0;
    if (__builtin_mul_overflow(shape[0], shape[1], &count)) {
        lk_call_refuse(call, "%s must have fewer than 2^31 pixels, got %lld x %lld",
                       call->args[0].name, (long long)shape[1], (long long)shape[0]);
        return false;
    }
    *items = (lk_items){.count = count};
    return true;
}

static PyObject *motion_from_depth(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { DEPTH, ALPHA, OUT, COUNT };
    static const lk_arg table[COUNT] = {
        {"depth", F16 | F32, {RENDER_DIMS}, LK_STRIDED},
        {"alpha", F16 | F32, {RENDER_DIMS}, LK_STRIDED | LK_OPTIONAL},
        {"out", F16 | F32, {RENDER_DIMS, LK_FIXED(2)}, LK_OUTPUT},
    };
    PyObject *tensors, *stream, *reprojection;
    int orthographic, kind;
    lk_motion_from_depth_args job = {0};
    if (!PyArg_ParseTuple(args, "OOO(ffffiip)(ff)(ifffff)", &tensors, &stream, &reprojection,
                          &job.fx, &job.fy, &job.cx, &job.cy, &job.width, &job.height,
                          &orthographic, &job.jitter_x, &job.jitter_y, &kind, &job.least, &job.most,
                          &job.origin, &job.q_at_origin, &job.slope)) {
        return NULL;
    }
    const lk_reprojection *previous = lk_host_floats(reprojection, 4, 4);
    if (!previous) {
        return PyErr_Format(PyExc_ValueError, "the reprojection must be float32 [4, 4]");
    }
    job.previous = *previous;
    job.orthographic = orthographic;
    job.kind = kind;
    lk_call call = {.name = "motion_from_depth", .args = table, .count = COUNT};
    lk_name_size(&call.sizes, "H", job.height, "camera");
    lk_name_size(&call.sizes, "W", job.width, "camera");
    if (lk_call_begin(&call, tensors, stream) < 0 || !count_pixels(&call, &job.items)) {
        return NULL;
    }
    job.depth = lk_image_of(&call.tensors[DEPTH]);
    job.alpha = lk_image_of(&call.tensors[ALPHA]);
    job.out = lk_image_of(&call.tensors[OUT]);
    lk_status status;
    LK_WITHOUT_GIL(status = LK_RUN(lk_motion_from_depth, &job, call.target));
    return lk_call_end(&call, status);
}

static PyObject *convert_motion(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { MOTION, OUT, COUNT };
    static const lk_arg table[COUNT] = {
        {"motion", F16 | F32, {RENDER_DIMS, LK_FIXED(2)}, LK_STRIDED},
        {"out", F16 | F32, {RENDER_DIMS, LK_FIXED(2)}, LK_OUTPUT},
    };
    PyObject *tensors, *stream;
    lk_convert_motion_args job = {0};
    lk_call call = {.name = "convert_motion", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OO(ff)(ff)", &tensors, &stream, &job.scale_x, &job.scale_y,
                          &job.offset_x, &job.offset_y) ||
        lk_call_begin(&call, tensors, stream) < 0 || !count_pixels(&call, &job.items)) {
        return NULL;
    }
    job.width = (int)call.tensors[MOTION].shape[1];
    job.motion = lk_image_of(&call.tensors[MOTION]);
    job.out = lk_image_of(&call.tensors[OUT]);
    lk_status status;
    LK_WITHOUT_GIL(status = LK_RUN(lk_convert_motion, &job, call.target));
    return lk_call_end(&call, status);
}

static PyMethodDef functions[] = {
    {"upscaler_motion_from_depth", motion_from_depth, METH_VARARGS, NULL},
    {"upscaler_convert_motion", convert_motion, METH_VARARGS, NULL},
    {0},
};

int lk_add_upscaler_motion(PyObject *module) {
    return PyModule_AddFunctions(module, functions);
}
