/* Bindings for the cameras of the drop-in Pulsar classes. */
#include "spheres_scene.h"

#include "spheres/pulsar.h"

#define VECTORS_ARG                                                                                \
    {"cam_params", F32, {LK_NAMED("B"), LK_NAMED("length")}, LK_BATCHED | LK_STRIDED}
#define CAMERA_DIMS {LK_NAMED("B"), LK_FIXED(LK_CAMERA_FLOATS)}

static bool read_vectors(lk_pulsar_args *job, const lk_sphere_scene *scene,
                         const lk_tensor *vectors, int right_handed, int rotate_eye) {
    const int64_t length = vectors->shape[1];
    *job = (lk_pulsar_args){.views = scene->views,
                            .length = (int)length,
                            .width = scene->width,
                            .height = scene->height,
                            .orthographic = scene->orthographic,
                            .right_handed = right_handed,
                            .rotate_eye = rotate_eye,
                            .pulsar_gradient = scene->pulsar_gradient,
                            .vectors = vectors->data,
                            .view_stride = vectors->strides[0],
                            .entry_stride = vectors->strides[1]};
    return vectors->shape[0] == scene->views &&
           (length == 8 || length == 10 || length == 11 || length == 13);
}

/* Checks the spheres and converts the cameras, leaving both verdicts in one tensor. */
static PyObject *prepare(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { VECTORS = LK_SCENE_ARGS, CAMERAS, STATUS, COUNT };
    static const lk_arg table[COUNT] = {
        LK_SCENE_TABLE,
        [VECTORS] = VECTORS_ARG,
        [CAMERAS] = {"cameras", F32, CAMERA_DIMS, LK_OUTPUT},
        [STATUS] = {"status", INT32, {LK_FIXED(2)}, LK_OUTPUT},
    };
    PyObject *tensors, *settings;
    int right_handed, rotate_eye;
    lk_spheres_check_args check;
    lk_pulsar_args job;
    lk_call call = {.name = "Renderer", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OOpp", &tensors, &settings, &right_handed, &rotate_eye) ||
        lk_begin_scene(&call, &check.scene, tensors, Py_None, settings) < 0) {
        return NULL;
    }
    if (!read_vectors(&job, &check.scene, &call.tensors[VECTORS], right_handed, rotate_eye)) {
        return lk_call_refuse(&call, "cam_params must have 8, 10, 11 or 13 entries for each view");
    }
    job.cameras = call.tensors[CAMERAS].data;
    job.status = check.problems = call.tensors[STATUS].data;
    lk_status status = lk_spheres_check(&check, call.target);
    status = status == LK_OK ? lk_pulsar_cameras(&job, call.target) : status;
    return lk_call_end(&call, status);
}

static PyObject *pull_back(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { VECTORS, FROM, TO, COUNT };
    static const lk_arg table[COUNT] = {
        [VECTORS] = VECTORS_ARG,
        [FROM] = {"the gradient of cameras", F32, CAMERA_DIMS},
        [TO] = {"the gradient of cam_params",
                F32,
                {LK_NAMED("B"), LK_NAMED("length")},
                LK_OUTPUT | LK_BATCHED},
    };
    PyObject *tensors, *settings;
    int right_handed, rotate_eye;
    lk_sphere_scene scene;
    lk_pulsar_args job;
    lk_call call = {.name = "Renderer", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OOpp", &tensors, &settings, &right_handed, &rotate_eye) ||
        lk_read_settings(&scene, settings) < 0) {
        return NULL;
    }
    lk_name_size(&call.sizes, "B", scene.views, "the settings");
    if (lk_call_begin(&call, tensors, Py_None) < 0) {
        return NULL;
    }
    if (!read_vectors(&job, &scene, &call.tensors[VECTORS], right_handed, rotate_eye) ||
        call.tensors[TO].shape[0] != scene.views) {
        return lk_call_refuse(&call, "cam_params must have 8, 10, 11 or 13 entries for each view");
    }
    job.to_cameras = call.tensors[FROM].data;
    job.to_vectors = call.tensors[TO].data;
    return lk_call_end(&call, lk_pulsar_cameras(&job, call.target));
}

static PyMethodDef functions[] = {
    {"pulsar_prepare", prepare, METH_VARARGS, NULL},
    {"pulsar_pull_back", pull_back, METH_VARARGS, NULL},
    {0},
};

int lk_add_pulsar(PyObject *module) {
    return PyModule_AddFunctions(module, functions);
}
