/* Bindings of the upscaler's input stage. Each takes (tensors, stream, ...): see _native.pyi. */
#include "call.h"

#include "upscaler/upscaler.h"

/* The tensors that describe a frame, with which both passes' tables start. */
enum {
    COLOR,
    DEPTH,
    MOTION,
    HISTORY,
    STATE,
    PREVIOUS_MOTION,
    JITTER,
    PREVIOUS_JITTER,
    EXPOSURE,
    PREVIOUS_EXPOSURE,
    RESET,
    FRAME,
    FRAME_COUNT
};

#define RENDER_DIMS LK_NAMED("H"), LK_NAMED("W")
#define HISTORY_DIMS LK_NAMED("h"), LK_NAMED("w"), LK_FIXED(4)
#define FEATURE_DIMS LK_NAMED("padded H"), LK_NAMED("padded W"), LK_FIXED(LK_SLOTS)
#define SCALAR .flags = LK_ANY_SHAPE | LK_OPTIONAL
// clang-format off
#define FRAME_ARGS                                                                                 \
    {"color", F16 | F32, {RENDER_DIMS, LK_FIXED(4)}, LK_STRIDED},                                  \
    {"depth", F16 | F32, {RENDER_DIMS}, LK_STRIDED},                                               \
    {"motion", F16 | F32, {RENDER_DIMS, LK_FIXED(2)}, LK_STRIDED},                                 \
    {"history", F16 | F32, {HISTORY_DIMS}, LK_STRIDED | LK_OPTIONAL},                              \
    {"state", F16 | F32, {RENDER_DIMS, LK_FIXED(4)}, LK_STRIDED | LK_OPTIONAL},                    \
    {"previous_motion", F16 | F32, {RENDER_DIMS, LK_FIXED(2)}, LK_STRIDED | LK_OPTIONAL},          \
    {"jitter", F32, {LK_FIXED(2)}, LK_OPTIONAL},                                                   \
    {"previous_jitter", F32, {LK_FIXED(2)}, LK_OPTIONAL},                                          \
    {"exposure", F32, SCALAR},                                                                     \
    {"previous_exposure", F32, SCALAR},                                                            \
    {"reset", LK_TYPE(LK_BOOL) | BYTES | INT32 | LK_TYPE(LK_INT64), SCALAR},                       \
    {"frame", INT32 | LK_TYPE(LK_INT64), SCALAR}
// clang-format on

static bool parse_frame(PyObject *settings, PyObject *scalars, lk_frame_inputs *inputs) {
    lk_frame_axis *x = &inputs->axes[0], *y = &inputs->axes[1];
    lk_frame_scalars *s = &inputs->scalars;
    int reversed_depth = 0, ldr = 0;
    const bool parsed =
        PyArg_Parse(settings, "((ii)(ff)(ff)ffpp)", &x->output_size, &y->output_size,
                    &x->motion_scale, &y->motion_scale, &x->motion_offset, &y->motion_offset,
                    &inputs->change_scale, &inputs->change_gain, &reversed_depth, &ldr) &&
        PyArg_Parse(scalars, "((ff)(ff)ffpi)", &s->jitter[0], &s->jitter[1], &s->previous_jitter[0],
                    &s->previous_jitter[1], &s->exposure, &s->previous_exposure, &s->reset,
                    &s->frame);
    inputs->reversed_depth = reversed_depth;
    inputs->ldr = ldr;
    s->frame &= LK_NOISE_FRAMES - 1;
    return parsed;
}

/* These refuse and release the call where they return false. */

static bool check_sides(lk_call *call, int index, int least) {
    const int64_t *shape = call->tensors[index].shape;
    const bool fits = shape[0] >= least && shape[1] >= least && shape[0] <= LK_MAX_RENDER_SIDE &&
                      shape[1] <= LK_MAX_RENDER_SIDE;
    if (!fits) {
        lk_call_refuse(call, "%s must have sides from %d to %d, got %lld x %lld",
                       call->args[index].name, least, LK_MAX_RENDER_SIDE, (long long)shape[1],
                       (long long)shape[0]);
    }
    return fits;
}

/* That two axes of a tensor, from `axis` on, are the padded frame's over `divisor`. */
static bool check_padded(lk_call *call, int index, int axis, int divisor,
                         const lk_frame_inputs *inputs) {
    const int64_t *shape = &call->tensors[index].shape[axis];
    const int rows = inputs->axes[1].padded_size / divisor,
              columns = inputs->axes[0].padded_size / divisor;
    const bool fits = !call->tensors[index].object || (shape[0] == rows && shape[1] == columns);
    if (!fits) {
        lk_call_refuse(
            call, "%s must have %d rows and %d columns for this frame, got %lld and %lld",
            call->args[index].name, rows, columns, (long long)shape[0], (long long)shape[1]);
    }
    return fits;
}

static bool read_frame(lk_call *call, lk_frame_inputs *inputs) {
    const lk_tensor *t = call->tensors;
    if (!check_sides(call, COLOR, 0) ||
        (t[HISTORY].object && !check_sides(call, HISTORY, lk_element_count(&t[COLOR]) > 0))) {
        return false;
    }
    for (int i = HISTORY; i <= PREVIOUS_MOTION; i++) {
        if (!t[i].object && !inputs->scalars.reset) {
            lk_call_refuse(call, "%s is needed, unless reset=True", call->args[i].name);
            return false;
        }
    }
    for (int i = EXPOSURE; i <= FRAME; i++) {
        if (t[i].object && lk_element_count(&t[i]) != 1) {
            lk_call_refuse(call, "%s must have one element, got %lld", call->args[i].name,
                           (long long)lk_element_count(&t[i]));
            return false;
        }
    }
    inputs->color = lk_image_of(&t[COLOR]);
    inputs->depth = lk_image_of(&t[DEPTH]);
    inputs->motion = lk_image_of(&t[MOTION]);
    inputs->history = lk_image_of(&t[HISTORY]);
    inputs->state = lk_image_of(&t[STATE]);
    inputs->previous_motion = lk_image_of(&t[PREVIOUS_MOTION]);
    for (int i = 0; i < 2; i++) {
        inputs->axes[i].size = (int)t[COLOR].shape[1 - i];
        inputs->axes[i].history_size = (int)t[HISTORY].shape[1 - i];
    }
    lk_frame_scalars *s = &inputs->scalars;
    s->jitter_at = t[JITTER].data;
    s->previous_jitter_at = t[PREVIOUS_JITTER].data;
    s->exposure_at = t[EXPOSURE].data;
    s->previous_exposure_at = t[PREVIOUS_EXPOSURE].data;
    s->reset_at = t[RESET].data;
    s->reset_bytes = t[RESET].type.bits / 8;
    s->frame_at = t[FRAME].data;
    lk_prepare_inputs(inputs);
    return true;
}

static PyObject *embed(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { NOISE = FRAME_COUNT, WEIGHTS, BIAS, TOKENS, CANDIDATES, FEATURES, COUNT };
    PyObject *tensors, *stream, *settings, *scalars;
    int exact, planar;
    lk_embed_args job = {0};
    if (!PyArg_ParseTuple(args, "OOOOpp", &tensors, &stream, &settings, &scalars, &exact,
                          &planar) ||
        !parse_frame(settings, scalars, &job.inputs)) {
        return NULL;
    }
    static const lk_arg layouts[] = {
        {"tokens",
         FP8,
         {LK_NAMED("rows"), LK_NAMED("columns"), LK_FIXED(LK_TOKEN_CHANNELS)},
         LK_OUTPUT},
        {"tokens",
         FP8,
         {LK_FIXED(2), LK_NAMED("rows"), LK_NAMED("columns"), LK_FIXED(LK_TOKEN_CHANNELS / 2)},
         LK_OUTPUT},
    };
    const lk_arg table[COUNT] = {
        FRAME_ARGS,
        {"noise",
         LK_TYPE(LK_UINT16),
         {LK_FIXED(LK_NOISE_FRAMES), LK_FIXED(LK_NOISE_SIDE), LK_FIXED(LK_NOISE_SIDE)}},
        {"weights", FP8, {LK_FIXED(LK_TOKEN_POSITIONS * LK_SLOTS), LK_FIXED(LK_TOKEN_CHANNELS)}},
        {"bias", F16, {LK_FIXED(LK_TOKEN_CHANNELS)}},
        layouts[planar],
        {"candidates", F16, {LK_FIXED(3), RENDER_DIMS, LK_FIXED(2)}, LK_OUTPUT},
        {"features", FP8, {FEATURE_DIMS}, LK_OUTPUT | LK_OPTIONAL},
    };
    lk_call call = {.name = "embed", .args = table, .count = COUNT};
    if (lk_call_begin(&call, tensors, stream) < 0 || !read_frame(&call, &job.inputs) ||
        !check_padded(&call, TOKENS, planar, 2, &job.inputs) ||
        !check_padded(&call, FEATURES, 0, 1, &job.inputs)) {
        return NULL;
    }
    const lk_tensor *t = call.tensors;
    job.noise = t[NOISE].data;
    job.weights = t[WEIGHTS].data;
    job.bias = t[BIAS].data;
    job.exact = exact;
    job.planar = planar;
    job.tokens = t[TOKENS].data;
    job.candidates = t[CANDIDATES].data;
    job.features = t[FEATURES].data;
    lk_status status = LK_OK;
    if (lk_element_count(&t[COLOR]) > 0) {
        LK_WITHOUT_GIL(status = LK_RUN(lk_embed, &job, call.target));
    }
    return lk_call_end(&call, status);
}

static PyObject *backward(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { FEATURES = FRAME_COUNT, TO_HISTORY, TO_STATE, COUNT };
    static const lk_arg table[COUNT] = {
        FRAME_ARGS,
        {"feature_gradient", F32, {FEATURE_DIMS}},
        {"the history's gradient", F32, {HISTORY_DIMS}, LK_OUTPUT},
        {"the state's gradient", F32, {RENDER_DIMS, LK_FIXED(4)}, LK_OUTPUT},
    };
    PyObject *tensors, *stream, *settings, *scalars;
    int deterministic;
    lk_features_backward_args job = {0};
    lk_call call = {.name = "features_backward", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OOOOp", &tensors, &stream, &settings, &scalars, &deterministic) ||
        !parse_frame(settings, scalars, &job.inputs) || lk_call_begin(&call, tensors, stream) < 0 ||
        !read_frame(&call, &job.inputs) || !check_padded(&call, FEATURES, 0, 1, &job.inputs)) {
        return NULL;
    }
    const lk_tensor *t = call.tensors;
    job.items = (lk_items){(int)(lk_element_count(&t[FEATURES]) / LK_SLOTS), deterministic};
    job.features = t[FEATURES].data;
    job.history = t[TO_HISTORY].data;
    job.state = t[TO_STATE].data;
    lk_status status = LK_OK;
    for (int i = TO_HISTORY; i <= TO_STATE && status == LK_OK; i++) {
        const size_t bytes = lk_element_count(&t[i]) * sizeof(float);
        status = bytes ? lk_zero(t[i].data, bytes, call.target) : LK_OK;
    }
    if (status == LK_OK && job.items.count > 0) {
        LK_WITHOUT_GIL(status = LK_RUN(lk_features_backward, &job, call.target));
    }
    return lk_call_end(&call, status);
}

enum { EXPOSURE_WORKSPACE_BYTES = LK_EXPOSURE_BANDS * sizeof(lk_luminance) };

static PyObject *exposure(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { OUT = COLOR + 1, WORKSPACE, COUNT };
    static const lk_arg table[COUNT] = {
        {"color", F16 | F32, {RENDER_DIMS, LK_NAMED("C")}, LK_STRIDED},
        {"out", F32, .flags = LK_ANY_SHAPE | LK_OUTPUT},
        {"workspace", BYTES, {LK_NAMED("bytes")}, LK_OUTPUT},
    };
    PyObject *tensors, *stream;
    lk_exposure_args job;
    lk_call call = {.name = "auto_exposure", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OOf", &tensors, &stream, &job.key) ||
        lk_call_begin(&call, tensors, stream) < 0 || !check_sides(&call, COLOR, 0)) {
        return NULL;
    }
    const lk_tensor *t = call.tensors;
    const long long channels = t[COLOR].shape[2];
    if (channels != 3 && channels != 4) {
        return lk_call_refuse(&call, "color must have 3 or 4 channels, got %lld", channels);
    }
    if (lk_element_count(&t[OUT]) != 1) {
        return lk_call_refuse(&call, "out must have one element, got %lld",
                              (long long)lk_element_count(&t[OUT]));
    }
    if (!lk_is_workspace(&t[WORKSPACE], EXPOSURE_WORKSPACE_BYTES)) {
        return lk_call_refuse(&call, "the workspace does not fit");
    }
    job.color = lk_image_of(&t[COLOR]);
    job.width = (int)t[COLOR].shape[1];
    job.height = (int)t[COLOR].shape[0];
    job.packed = channels == 4 && lk_is_packed(&job.color, LK_FLOAT16, 4);
    job.bands = t[WORKSPACE].data;
    job.exposure = t[OUT].data;
    lk_status status;
    LK_WITHOUT_GIL(status = LK_RUN(lk_auto_exposure, &job, call.target));
    return lk_call_end(&call, status);
}

static PyMethodDef functions[] = {
    {"upscaler_embed", embed, METH_VARARGS, NULL},
    {"upscaler_backward", backward, METH_VARARGS, NULL},
    {"upscaler_exposure", exposure, METH_VARARGS, NULL},
    {0},
};

int lk_add_upscaler(PyObject *module) {
    return PyModule_AddIntConstant(module, "MAX_RENDER_SIDE", LK_MAX_RENDER_SIDE) < 0 ||
                   PyModule_AddIntConstant(module, "EXPOSURE_WORKSPACE_BYTES",
                                           EXPOSURE_WORKSPACE_BYTES) < 0
               ? -1
               : PyModule_AddFunctions(module, functions);
}
