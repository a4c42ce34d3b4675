/* Bindings of the whole upscaler. See _native.pyi. */
#include "call.h"

#include "upscaler/pipeline.h"

static bool check_sizes(const lk_upscale_args *job) {
    for (int i = 0; i < 2; i++) {
        if (job->size[i] < 1 || job->size[i] > job->output_size[i] ||
            job->output_size[i] > LK_MAX_RENDER_SIDE) {
            PyErr_SetString(PyExc_ValueError, "upscale: the sizes are out of range");
            return false;
        }
    }
    return true;
}

static PyObject *workspace_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
    lk_upscale_args job = {0};
    int device;
    if (!PyArg_ParseTuple(args, "(ii)(ii)i", &job.size[0], &job.size[1], &job.output_size[0],
                          &job.output_size[1], &device) ||
        !check_sizes(&job)) {
        return NULL;
    }
    return PyLong_FromSize_t(lk_upscaler_workspace_bytes(job.size, job.output_size, device));
}

static PyObject *upscale(PyObject *Py_UNUSED(module), PyObject *args) {
    /* The upscaler's own tensors come first, so that a frame elsewhere is the one that is named. */
    enum {
        WORKSPACE,
        NOISE,
        EMBEDDING,
        BIAS,
        LAYERS,
        COLOR,
        DEPTH,
        MOTION,
        JITTER,
        EXPOSURE,
        RESET,
        OUT,
        PACKED_OUT, /* only checked, so that a bad one is refused before the history moves */
        COUNT
    };
    PyObject *tensors, *stream;
    lk_upscale_args job = {0};
    lk_frame_scalars *s = &job.scalars;
    int ldr, reversed_depth, auto_exposure, row_bytes;
    if (!PyArg_ParseTuple(args, "OO((ii)(ii)pp)(iii)((ff)fp)p", &tensors, &stream, &job.size[0],
                          &job.size[1], &job.output_size[0], &job.output_size[1], &ldr,
                          &reversed_depth, &job.channels, &job.output_channels, &row_bytes,
                          &s->jitter[0], &s->jitter[1], &s->exposure, &s->reset, &auto_exposure) ||
        !check_sizes(&job)) {
        return NULL;
    }
    job.channels = job.channels == 3 ? 3 : 4;
    job.output_channels = job.output_channels == 3 ? 3 : 4;
    const lk_dim width = LK_FIXED(job.size[0]), height = LK_FIXED(job.size[1]);
    const lk_arg table[COUNT] = {
        {"the upscaler", BYTES, {LK_NAMED("bytes")}, LK_OUTPUT},
        {"noise",
         LK_TYPE(LK_UINT16),
         {LK_FIXED(LK_NOISE_FRAMES), LK_FIXED(LK_NOISE_SIDE), LK_FIXED(LK_NOISE_SIDE)}},
        {"embedding", FP8, {LK_FIXED(LK_TOKEN_POSITIONS * LK_SLOTS), LK_FIXED(LK_TOKEN_CHANNELS)}},
        {"bias", F16, {LK_FIXED(LK_TOKEN_CHANNELS)}},
        {"layers", F16 | F32, {LK_FIXED(lk_upscaler_layers_size())}},
        {"color", F16 | F32, {height, width, LK_FIXED(job.channels)}, LK_STRIDED},
        {"depth", F16 | F32, {height, width}, LK_STRIDED},
        {"motion", F16 | F32, {height, width, LK_FIXED(2)}, LK_STRIDED},
        {"jitter", F32, {LK_FIXED(2)}, LK_OPTIONAL},
        {"exposure", F32, .flags = LK_ANY_SHAPE | LK_OPTIONAL},
        {"reset", LK_TYPE(LK_BOOL) | BYTES | INT32 | LK_TYPE(LK_INT64),
         .flags = LK_ANY_SHAPE | LK_OPTIONAL},
        {"out",
         F16,
         {LK_FIXED(job.output_size[1]), LK_FIXED(job.output_size[0]),
          LK_FIXED(job.output_channels)},
         LK_OUTPUT},
        {"out",
         BYTES,
         {LK_FIXED(job.output_size[1]), LK_FIXED(row_bytes)},
         LK_OUTPUT | LK_PITCHED | LK_OPTIONAL},
    };
    lk_call call = {.name = "upscale", .args = table, .count = COUNT};
    if (lk_call_begin(&call, tensors, stream) < 0) {
        return NULL;
    }
    const lk_tensor *t = call.tensors;
    for (int i = EXPOSURE; i <= RESET; i++) {
        if (t[i].object && lk_element_count(&t[i]) != 1) {
            return lk_call_refuse(&call, "%s must have one element, got %lld", table[i].name,
                                  (long long)lk_element_count(&t[i]));
        }
    }
    const size_t bytes = lk_upscaler_workspace_bytes(job.size, job.output_size, call.target.device);
    if (!lk_is_workspace(&t[WORKSPACE], bytes) || !lk_is_aligned(t[LAYERS].data, 16) ||
        t[LAYERS].type.bits != (call.target.device == LK_CPU ? 32 : 16)) {
        return lk_call_refuse(&call, "the workspace or the layers do not fit");
    }
    job.ldr = ldr;
    job.reversed_depth = reversed_depth;
    job.auto_exposure = auto_exposure;
    job.color = lk_image_of(&t[COLOR]);
    job.depth = lk_image_of(&t[DEPTH]);
    job.motion = lk_image_of(&t[MOTION]);
    s->jitter_at = t[JITTER].data;
    s->exposure_at = t[EXPOSURE].data;
    s->reset_at = t[RESET].data;
    s->reset_bytes = t[RESET].type.bits / 8;
    job.output = t[OUT].data;
    job.noise = t[NOISE].data;
    job.embedding = t[EMBEDDING].data;
    job.embedding_bias = t[BIAS].data;
    job.layers = t[LAYERS].data;
    lk_status status;
    LK_WITHOUT_GIL(status = lk_upscale(job, t[WORKSPACE].data, call.target));
    return lk_call_end(&call, status);
}

static PyMethodDef functions[] = {
    {"upscaler_workspace_bytes", workspace_bytes, METH_VARARGS, NULL},
    {"upscaler_frame", upscale, METH_VARARGS, NULL},
    {0},
};

int lk_add_upscaler_pipeline(PyObject *module) {
    return PyModule_AddFunctions(module, functions);
}
