/* The binding of the tracer that draws the upscaler's training frames: see _native.pyi. */
#include "call.h"

#include "upscaler/tracer.h"

enum { STAGES, OBJECTS, POSES, ATLAS, JITTER, COLOR, DEPTH, MOTION, TRUTH, COUNT };

#define FRAMES LK_NAMED("frames")
#define SCENES LK_NAMED("scenes")
#define RENDER_DIMS FRAMES, LK_NAMED("H"), LK_NAMED("W")

static const lk_arg table[COUNT] = {
    {"stages", BYTES, {FRAMES, SCENES, LK_FIXED(sizeof(lk_scene_stage))}},
    {"objects", BYTES, {SCENES, LK_NAMED("objects"), LK_FIXED(sizeof(lk_scene_object))}},
    {"poses", BYTES, {FRAMES, SCENES, LK_NAMED("objects"), LK_FIXED(sizeof(lk_scene_pose))}},
    {"atlas", BYTES, {LK_NAMED("tiles"), LK_FIXED(LK_ATLAS_TEXELS), LK_FIXED(4)}},
    {"jitter", F32, {FRAMES, LK_FIXED(2)}},
    {"color", F16, {RENDER_DIMS, LK_FIXED(3)}, LK_OUTPUT},
    {"depth", F32, {RENDER_DIMS}, LK_OUTPUT},
    {"motion", F16, {RENDER_DIMS, LK_FIXED(2)}, LK_OUTPUT},
    {"truth", F16, {FRAMES, LK_NAMED("output H"), LK_NAMED("output W"), LK_FIXED(3)}, LK_OUTPUT},
};

/* Whether an int can count the items of these frames. */
static bool fits(const lk_tensor *planes) {
    const int64_t *shape = planes->shape;
    return shape[0] * (shape[1] + LK_PATCH_HEIGHT) * (shape[2] + LK_PATCH_WIDTH) <= INT32_MAX;
}

static lk_status run(lk_trace_args *job, int64_t frames, lk_target target) {
    job->items.count = (int)lk_traced_items(frames, job->render_size);
    LK_TRY(LK_RUN(lk_trace_inputs, job, target));
    job->items.count = (int)lk_traced_items(frames, job->output_size);
    return LK_RUN(lk_trace_truth, job, target);
}

static PyObject *trace(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *tensors, *stream;
    int ldr;
    lk_trace_args job = {0};
    lk_call call = {.name = "render_sequence", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OOiipI", &tensors, &stream, &job.views, &job.samples, &ldr,
                          &job.seed) ||
        lk_call_begin(&call, tensors, stream) < 0) {
        return NULL;
    }
    const lk_tensor *t = call.tensors;
    for (int i = 0; i < COUNT; i++) {
        if (lk_element_count(&t[i]) == 0 || ((i == COLOR || i == TRUTH) && !fits(&t[i]))) {
            return lk_call_refuse(&call, "%s is empty or too large", table[i].name);
        }
        if (i <= ATLAS && !lk_is_aligned(t[i].data, LK_TABLE_ALIGNMENT)) {
            return lk_call_refuse(&call, "%s must be aligned to %d bytes", table[i].name,
                                  LK_TABLE_ALIGNMENT);
        }
    }
    if (job.views < 1 || (int64_t)job.views * job.views != t[OBJECTS].shape[0] || job.samples < 1) {
        return lk_call_refuse(&call, "needs views x views scenes, and at least one sample");
    }
    const int64_t frames = t[JITTER].shape[0];
    for (int i = 0; i < 2; i++) {
        job.render_size[i] = (int)t[COLOR].shape[2 - i];
        job.output_size[i] = (int)t[TRUTH].shape[2 - i];
    }
    job.ldr = ldr;
    job.capacity = (int)t[OBJECTS].shape[1];
    job.tiles = (int)t[ATLAS].shape[0];
    job.stages = t[STAGES].data;
    job.objects = t[OBJECTS].data;
    job.poses = t[POSES].data;
    job.atlas = t[ATLAS].data;
    job.jitter = t[JITTER].data;
    job.color = t[COLOR].data;
    job.depth = t[DEPTH].data;
    job.motion = t[MOTION].data;
    job.truth = t[TRUTH].data;
    lk_status status;
    LK_WITHOUT_GIL(status = run(&job, frames, call.target));
    return lk_call_end(&call, status);
}

static PyMethodDef functions[] = {
    {"upscaler_trace", trace, METH_VARARGS, NULL},
    {0},
};

int lk_add_upscaler_scenes(PyObject *module) {
    return PyModule_AddFunctions(module, functions);
}
