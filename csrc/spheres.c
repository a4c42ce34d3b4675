/* Bindings of kernels/spheres. Each takes (tensors, stream, settings, ...); _native.pyi lists them.
   The Python layer checks the settings with better messages, so these checks only guard memory. */
#include "spheres_scene.h"

#include "spheres/fit.h"

#define PIXEL_DIMS LK_NAMED("B"), LK_NAMED("H"), LK_NAMED("W")
#define RESULT (LK_OUTPUT | LK_BATCHED)
#define EXTRA (RESULT | LK_OPTIONAL)
#define INCOMING (LK_OPTIONAL | LK_BATCHED | LK_STRIDED)

/* Whether tensors first .. last all have a batch axis, if there are several views. */
static bool hold_all_views(const lk_call *call, int first, int last, int views) {
    bool held = true;
    for (int i = first; i <= last; i++) {
        held &= !call->tensors[i].object || call->tensors[i].shape[0] == views;
    }
    return held;
}

static PyObject *render(PyObject *Py_UNUSED(module), PyObject *args) {
    enum {
        CAMERAS = LK_SCENE_ARGS,
        POSES,
        COLOR,
        DEPTH,
        ALPHA,
        IDS,
        DEPTHS,
        WEIGHTS,
        HITS,
        STATE,
        TRACE,
        SCRATCH,
        COUNT
    };
    static const lk_arg table[COUNT] = {
        LK_SCENE_TABLE,
        [CAMERAS] = {"camera", F32, {LK_NAMED("B"), LK_FIXED(LK_CAMERA_FLOATS)}, LK_OPTIONAL},
        [POSES] = {"camera_to_world",
                   F32,
                   {LK_NAMED("B"), LK_FIXED(4), LK_FIXED(4)},
                   LK_OPTIONAL | LK_BATCHED},
        [COLOR] = {"out", F32, {PIXEL_DIMS, LK_NAMED("K")}, RESULT},
        [DEPTH] = {"out.depth", F32, {PIXEL_DIMS}, RESULT},
        [ALPHA] = {"out.alpha", F32, {PIXEL_DIMS}, RESULT},
        [IDS] = {"out.ids", INT32, {PIXEL_DIMS, LK_NAMED("track")}, EXTRA},
        [DEPTHS] = {"out.depths", F32, {PIXEL_DIMS, LK_NAMED("track")}, EXTRA},
        [WEIGHTS] = {"out.weights", F32, {PIXEL_DIMS, LK_NAMED("track")}, EXTRA},
        [HITS] = {"out.hits", INT32, {PIXEL_DIMS}, EXTRA},
        [STATE] = {"state", F32, {PIXEL_DIMS, LK_FIXED(3)}, EXTRA},
        [TRACE] = {"trace", BYTES, {LK_NAMED("trace")}, LK_OUTPUT | LK_OPTIONAL},
        [SCRATCH] = {"scratch", BYTES, {LK_NAMED("scratch")}, LK_OUTPUT},
    };
    PyObject *tensors, *stream, *settings, *host_cameras;
    lk_spheres_render_args job;
    lk_call call = {.name = "render", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OOOO", &tensors, &stream, &settings, &host_cameras) ||
        lk_begin_scene(&call, &job.scene, tensors, stream, settings) < 0) {
        return NULL;
    }
    const lk_tensor *t = call.tensors;
    job.cameras_on_host = !t[CAMERAS].object;
    job.cameras = job.cameras_on_host
                      ? lk_host_floats(host_cameras, job.scene.views, LK_CAMERA_FLOATS)
                      : t[CAMERAS].data;
    if (!hold_all_views(&call, POSES, STATE, job.scene.views)) {
        return lk_call_refuse(&call, "out needs a first axis for its %d views", job.scene.views);
    }
    /* A trace that nobody will read lies at the start of the scratch memory. */
    const lk_tensor *trace = &t[t[TRACE].object ? TRACE : SCRATCH];
    const size_t trace_bytes = lk_spheres_trace_bytes(&job.scene);
    const size_t skipped = t[TRACE].object ? 0 : trace_bytes;
    if (!job.cameras || !lk_is_workspace(trace, trace_bytes) ||
        !lk_is_workspace(&t[SCRATCH], skipped + lk_spheres_render_scratch_bytes(&job.scene))) {
        return lk_call_refuse(&call, "the cameras or a workspace do not fit the scene");
    }
    job.poses = t[POSES].data;
    job.color = t[COLOR].data;
    job.depth = t[DEPTH].data;
    job.alpha = t[ALPHA].data;
    job.ids = t[IDS].data;
    job.depths = t[DEPTHS].data;
    job.weights = t[WEIGHTS].data;
    job.hits = t[HITS].data;
    job.state = t[STATE].data;
    job.trace = trace->data;
    job.scratch = (char *)t[SCRATCH].data + skipped;
    lk_status status;
    LK_WITHOUT_GIL(status = lk_spheres_render(&job, call.target));
    return lk_call_end(&call, status);
}

static PyObject *backward(PyObject *Py_UNUSED(module), PyObject *args) {
    enum {
        COLOR = LK_SCENE_ARGS,
        DEPTH,
        ALPHA,
        TRACE,
        FROM_COLOR,
        FROM_DEPTH,
        FROM_ALPHA,
        TO_CENTERS,
        TO_RADII,
        TO_FEATURES,
        TO_OPACITY,
        TO_CAMERAS,
        TO_POSES,
        SCRATCH,
        COUNT
    };
    static const lk_arg table[COUNT] = {
        LK_SCENE_TABLE,
        [COLOR] = {"color", F32, {PIXEL_DIMS, LK_NAMED("K")}, LK_BATCHED},
        [DEPTH] = {"depth", F32, {PIXEL_DIMS}, LK_BATCHED},
        [ALPHA] = {"alpha", F32, {PIXEL_DIMS}, LK_BATCHED},
        [TRACE] = {"trace", BYTES, {LK_NAMED("trace")}},
        [FROM_COLOR] = {"the gradient of color", F32, {PIXEL_DIMS, LK_NAMED("K")}, INCOMING},
        [FROM_DEPTH] = {"the gradient of depth", F32, {PIXEL_DIMS}, INCOMING},
        [FROM_ALPHA] = {"the gradient of alpha", F32, {PIXEL_DIMS}, INCOMING},
        [TO_CENTERS] = {"the gradient of centers", F32, {LK_SPHERE_DIMS, LK_FIXED(3)}, RESULT},
        [TO_RADII] = {"the gradient of radii", F32, {LK_SPHERE_DIMS}, RESULT},
        [TO_FEATURES] = {"the gradient of features", F32, {LK_SPHERE_DIMS, LK_NAMED("K")}, RESULT},
        [TO_OPACITY] = {"the gradient of opacity", F32, {LK_SPHERE_DIMS}, EXTRA},
        [TO_CAMERAS] = {"the gradient of camera",
                        F32,
                        {LK_NAMED("B"), LK_FIXED(LK_CAMERA_FLOATS)},
                        LK_OUTPUT | LK_OPTIONAL},
        [TO_POSES] = {"the gradient of camera_to_world",
                      F32,
                      {LK_NAMED("B"), LK_FIXED(4), LK_FIXED(4)},
                      EXTRA},
        [SCRATCH] = {"scratch", BYTES, {LK_NAMED("scratch")}, LK_OUTPUT},
    };
    PyObject *tensors, *stream, *settings;
    int deterministic;
    lk_spheres_backward_args job;
    lk_call call = {.name = "backward", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OOOp", &tensors, &stream, &settings, &deterministic) ||
        lk_begin_scene(&call, &job.scene, tensors, stream, settings) < 0) {
        return NULL;
    }
    const lk_tensor *t = call.tensors;
    if (!hold_all_views(&call, COLOR, ALPHA, job.scene.views) ||
        !hold_all_views(&call, TO_POSES, TO_POSES, job.scene.views) ||
        !lk_is_workspace(&t[TRACE], lk_spheres_trace_bytes(&job.scene)) ||
        !lk_is_workspace(&t[SCRATCH], lk_spheres_backward_scratch_bytes(
                                          &job.scene, t[FROM_DEPTH].object != NULL))) {
        return lk_call_refuse(&call, "the rendered images or a workspace do not fit the scene");
    }
    job.color = t[COLOR].data;
    job.depth = t[DEPTH].data;
    job.alpha = t[ALPHA].data;
    job.trace = t[TRACE].data;
    job.color_gradient = lk_per_pixel_of(&t[FROM_COLOR]);
    job.depth_gradient = lk_per_pixel_of(&t[FROM_DEPTH]);
    job.alpha_gradient = lk_per_pixel_of(&t[FROM_ALPHA]);
    job.to_centers = lk_per_sphere_of(&t[TO_CENTERS]);
    job.to_radii = lk_per_sphere_of(&t[TO_RADII]);
    job.to_features = lk_per_sphere_of(&t[TO_FEATURES]);
    job.to_opacity = lk_per_sphere_of(&t[TO_OPACITY]);
    job.poses_only = t[TO_POSES].object != NULL;
    job.to_cameras = t[job.poses_only ? TO_POSES : TO_CAMERAS].data;
    job.deterministic = deterministic;
    job.scratch = t[SCRATCH].data;
    lk_status status;
    LK_WITHOUT_GIL(status = lk_spheres_backward(&job, call.target));
    return lk_call_end(&call, status);
}

static PyObject *check(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { PROBLEMS = LK_SCENE_ARGS, COUNT };
    static const lk_arg table[COUNT] = {LK_SCENE_TABLE,
                                        [PROBLEMS] = {"problems", INT32, {LK_FIXED(2)}, LK_OUTPUT}};
    PyObject *tensors, *stream, *settings;
    lk_spheres_check_args job;
    lk_call call = {.name = "render", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OOO", &tensors, &stream, &settings) ||
        lk_begin_scene(&call, &job.scene, tensors, stream, settings) < 0) {
        return NULL;
    }
    job.problems = call.tensors[PROBLEMS].data;
    lk_status status;
    LK_WITHOUT_GIL(status = lk_spheres_check(&job, call.target));
    return lk_call_end(&call, status);
}

static bool is_schedule(const lk_spheres_fit_args *job) {
    bool fits = job->schedule != NULL;
    for (int i = 0; fits && i < job->steps; i++) {
        fits = job->schedule[i].view >= 0 && job->schedule[i].view < (float)job->images;
    }
    return fits;
}

static PyObject *fit(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { PARAMETERS, MOMENTS, PIXELS, CAMERAS, BACKGROUND, ERROR, WORKSPACE, COUNT };
    static const lk_arg table[COUNT] = {
        [PARAMETERS] = {"parameters", F32, {LK_NAMED("N"), LK_FIXED(LK_FIT_FLOATS)}, LK_OUTPUT},
        [MOMENTS] = {"moments",
                     F32,
                     {LK_FIXED(2), LK_NAMED("N"), LK_FIXED(LK_FIT_FLOATS)},
                     LK_OUTPUT},
        [PIXELS] = {"images", BYTES, {PIXEL_DIMS, LK_FIXED(4)}},
        [CAMERAS] = {"cameras", F32, {LK_NAMED("B"), LK_FIXED(LK_CAMERA_FLOATS)}},
        [BACKGROUND] = {"background", F32, {LK_FIXED(3)}},
        [ERROR] = {"squared_error", LK_TYPE(LK_FLOAT64), {LK_FIXED(1)}, LK_OUTPUT},
        [WORKSPACE] = {"workspace", BYTES, {LK_NAMED("bytes")}, LK_OUTPUT},
    };
    PyObject *tensors, *stream, *settings, *schedule;
    int deterministic;
    lk_spheres_fit_args job;
    lk_call call = {.name = "fit", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OOOiiOp", &tensors, &stream, &settings, &job.samples, &job.steps,
                          &schedule, &deterministic) ||
        lk_read_settings(&job.scene, settings) < 0) {
        return NULL;
    }
    if (job.samples < 1 || job.scene.width % job.samples || job.scene.height % job.samples) {
        PyErr_SetString(PyExc_ValueError, "fit: samples must divide the width and the height");
        return NULL;
    }
    lk_name_size(&call.sizes, "H", job.scene.height / job.samples, "cameras");
    lk_name_size(&call.sizes, "W", job.scene.width / job.samples, "cameras");
    if (lk_call_begin(&call, tensors, stream) < 0) {
        return NULL;
    }
    const lk_tensor *t = call.tensors;
    if (lk_set_sphere_counts(&job.scene, t[PARAMETERS].shape[0], 3) < 0) {
        lk_call_abandon(&call);
        return NULL;
    }
    job.images = (int)t[PIXELS].shape[0];
    job.schedule = lk_host_floats(schedule, job.steps, sizeof(lk_fit_entry) / sizeof(float));
    if (job.scene.count == 0 || job.scene.views != 1 || !is_schedule(&job) ||
        !lk_is_aligned(t[PARAMETERS].data, 16) || !lk_is_aligned(t[MOMENTS].data, 16) ||
        !lk_is_workspace(&t[WORKSPACE], lk_spheres_fit_bytes(&job.scene))) {
        return lk_call_refuse(
            &call, "needs aligned spheres, one view, and a schedule and workspace to fit");
    }
    job.pixels = t[PIXELS].data;
    job.cameras = t[CAMERAS].data;
    job.background = t[BACKGROUND].data;
    job.parameters = t[PARAMETERS].data;
    job.moments = t[MOMENTS].data;
    job.squared_error = t[ERROR].data;
    job.workspace = t[WORKSPACE].data;
    job.deterministic = deterministic;
    lk_status status;
    LK_WITHOUT_GIL(status = lk_spheres_fit(&job, call.target));
    return lk_call_end(&call, status);
}

static PyObject *workspaces(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *settings;
    long long count, channels;
    lk_sphere_scene scene;
    if (!PyArg_ParseTuple(args, "OLL", &settings, &count, &channels) ||
        lk_read_settings(&scene, settings) < 0 ||
        lk_set_sphere_counts(&scene, count, channels) < 0) {
        return NULL;
    }
    return Py_BuildValue("nnnnn", (Py_ssize_t)lk_spheres_trace_bytes(&scene),
                         (Py_ssize_t)lk_spheres_render_scratch_bytes(&scene),
                         (Py_ssize_t)lk_spheres_backward_scratch_bytes(&scene, false),
                         (Py_ssize_t)lk_spheres_backward_scratch_bytes(&scene, true),
                         (Py_ssize_t)lk_spheres_fit_bytes(&scene));
}

static PyMethodDef functions[] = {
    {"spheres_render", render, METH_VARARGS, NULL},
    {"spheres_backward", backward, METH_VARARGS, NULL},
    {"spheres_check", check, METH_VARARGS, NULL},
    {"spheres_fit", fit, METH_VARARGS, NULL},
    {"spheres_workspaces", workspaces, METH_VARARGS, NULL},
    {0},
};

int lk_add_spheres(PyObject *module) {
    return PyModule_AddFunctions(module, functions);
}
