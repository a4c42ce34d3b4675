/* Bindings of kernels/textures. Each takes (tensors, stream, scalars...); _native.pyi lists them.
 */
#include "call.h"

#include "textures/textures.h"

#define IMAGE_DIMS {LK_NAMED("H"), LK_NAMED("W"), LK_NAMED("C")}
#define FINE_DIMS {LK_NAMED("H/4"), LK_NAMED("W/4"), LK_NAMED("F")}
#define COARSE_DIMS {LK_NAMED("H/8"), LK_NAMED("W/8"), LK_NAMED("G")}
#define TAPS_DIMS {LK_FIXED(LK_CELL_TEXELS), LK_FIXED(LK_CORNERS), LK_FIXED(LK_FINE_INPUTS)}
#define WEIGHTS_DIMS {LK_FIXED(LK_NEURONS), LK_FIXED(LK_WIDTH)}
#define RANGES_DIMS {LK_NAMED("C"), LK_FIXED(4)}

typedef struct {
    int width, height, channels;
} texture_size;

/* Checks the size, and names it and its grids' sizes for the argument table. */
static int begin(lk_call *call, texture_size size, PyObject *tensors, PyObject *stream) {
    if (lk_min(size.width, size.height) < 1 ||
        lk_max(size.width, size.height) > LK_TEXTURE_MAX_SIZE || size.channels < 1 ||
        size.channels > LK_TEXTURE_CHANNELS) {
        PyErr_Format(PyExc_ValueError,
                     "%s: size must be 1 to %d a side with 1 to %d channels, got %dx%d with %d",
                     call->name, LK_TEXTURE_MAX_SIZE, LK_TEXTURE_CHANNELS, size.width, size.height,
                     size.channels);
        return -1;
    }
    const char *origin = "the texture";
    lk_name_size(&call->sizes, "H", size.height, origin);
    lk_name_size(&call->sizes, "W", size.width, origin);
    lk_name_size(&call->sizes, "C", size.channels, origin);
    lk_name_size(&call->sizes, "H/4", lk_ceil_div(size.height, LK_FINE_CELL), origin);
    lk_name_size(&call->sizes, "W/4", lk_ceil_div(size.width, LK_FINE_CELL), origin);
    lk_name_size(&call->sizes, "H/8", lk_ceil_div(size.height, LK_COARSE_CELL), origin);
    lk_name_size(&call->sizes, "W/8", lk_ceil_div(size.width, LK_COARSE_CELL), origin);
    return lk_call_begin(call, tensors, stream);
}

/* Features of a grid, or 0 if they are not an even number up to `most`. */
static int features_of(const lk_tensor *grid, int most) {
    const int64_t features = grid->shape[2] * (grid->dtype == LK_UINT8 ? 2 : 1);
    return features % 2 == 0 && features <= most ? (int)features : 0;
}

/* Every table but that of the statistics begins with the two grids. On failure the call is over. */
static int read_grids(lk_call *call, texture_size size, lk_texture *texture) {
    const lk_tensor *fine = &call->tensors[0], *coarse = &call->tensors[1];
    *texture = (lk_texture){.width = size.width,
                            .height = size.height,
                            .channels = size.channels,
                            .fine_features = features_of(fine, LK_FINE_INPUTS),
                            .coarse_features = features_of(coarse, LK_COARSE_INPUTS),
                            .packed = fine->dtype == LK_UINT8,
                            .fine = fine->data,
                            .coarse = coarse->data};
    if (texture->fine_features == 0 || texture->coarse_features == 0 ||
        fine->dtype != coarse->dtype) {
        lk_call_refuse(call,
                       "fine and coarse must share a dtype and have an even number of features, "
                       "from 2 to %d and to %d",
                       LK_FINE_INPUTS, LK_COARSE_INPUTS);
        return -1;
    }
    return 0;
}

static bool is_mask_channel(int channel, texture_size size) {
    return channel >= -1 && channel < size.channels;
}

static PyObject *decode(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { FINE, COARSE, TAPS, WEIGHTS, SCALES, BIASES, RANGES, SOURCE, OUT, MSE, COUNT };
    static const lk_arg table[COUNT] = {
        [FINE] = {"the fine grid", BYTES | F32, FINE_DIMS},
        [COARSE] = {"the coarse grid", BYTES | F32, COARSE_DIMS},
        [TAPS] = {"taps", F32, TAPS_DIMS},
        [WEIGHTS] = {"weights",
                     BYTES | LK_TYPE(LK_INT8) | LK_TYPE(LK_FLOAT16) | F32 | LK_TYPE(LK_E4M3),
                     WEIGHTS_DIMS},
        [SCALES] = {"weight_scales", F32, {LK_FIXED(LK_NEURONS)}, LK_OPTIONAL},
        [BIASES] = {"biases", F32, {LK_FIXED(LK_NEURONS)}},
        [RANGES] = {"ranges", F32, RANGES_DIMS, LK_OPTIONAL},
        [SOURCE] = {"source", LK_IMAGE_TYPES, IMAGE_DIMS, LK_OPTIONAL | LK_STRIDED},
        [OUT] = {"out", LK_IMAGE_TYPES, IMAGE_DIMS, LK_OUTPUT | LK_PITCHED},
        [MSE] = {"mse", LK_TYPE(LK_FLOAT64), {LK_NAMED("C")}, LK_OUTPUT | LK_OPTIONAL},
    };
    PyObject *tensors, *stream;
    texture_size size;
    lk_texture_decode_args job = {.valid_channels = ~0u, .mask_channel = -1};
    lk_call call = {.name = "decode", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OO(iii)s|Ii", &tensors, &stream, &size.width, &size.height,
                          &size.channels, &call.name, &job.valid_channels, &job.mask_channel) ||
        begin(&call, size, tensors, stream) < 0 || read_grids(&call, size, &job.texture) < 0) {
        return NULL;
    }
    const lk_tensor *t = call.tensors;
    if (!t[SOURCE].object != !t[MSE].object || !is_mask_channel(job.mask_channel, size)) {
        return lk_call_refuse(&call, "source needs mse, and a mask channel that exists");
    }
    job.texture.taps = t[TAPS].data;
    job.texture.weight_dtype = t[WEIGHTS].dtype == LK_UINT8 ? LK_E4M3 : t[WEIGHTS].dtype;
    job.texture.weights = t[WEIGHTS].data;
    job.texture.weight_scales = t[SCALES].data;
    job.texture.biases = t[BIASES].data;
    job.texture.ranges = t[RANGES].data;
    job.source = lk_image_of(&t[SOURCE]);
    job.out = lk_image_of(&t[OUT]);
    job.mse = t[MSE].data;
    lk_status status;
    LK_WITHOUT_GIL(status = lk_texture_decode(&job, call.target));
    return lk_call_end(&call, status);
}

static PyObject *backward(PyObject *Py_UNUSED(module), PyObject *args) {
    enum {
        FINE,
        COARSE,
        TAPS,
        WEIGHTS,
        BIASES,
        GRADIENT,
        TO_FINE,
        TO_COARSE,
        TO_REST,
        WORKSPACE,
        COUNT
    };
    static const lk_arg table[COUNT] = {
        [FINE] = {"the fine grid", F32, FINE_DIMS},
        [COARSE] = {"the coarse grid", F32, COARSE_DIMS},
        [TAPS] = {"taps", F32, TAPS_DIMS},
        [WEIGHTS] = {"weights", F32, WEIGHTS_DIMS},
        [BIASES] = {"biases", F32, {LK_FIXED(LK_NEURONS)}},
        [GRADIENT] = {"gradient", F32, IMAGE_DIMS, LK_STRIDED},
        [TO_FINE] = {"fine_gradient", F32, FINE_DIMS, LK_OUTPUT},
        [TO_COARSE] = {"coarse_gradient", F32, COARSE_DIMS, LK_OUTPUT},
        [TO_REST] = {"parameter_gradient", F32, {LK_FIXED(LK_PARAMETERS)}, LK_OUTPUT},
        [WORKSPACE] = {"workspace", BYTES, {LK_NAMED("bytes")}, LK_OUTPUT},
    };
    PyObject *tensors, *stream;
    texture_size size;
    lk_texture_backward_args job;
    lk_call call = {.name = "backward", .args = table, .count = COUNT};
    lk_name_size(&call.sizes, "bytes", (int64_t)lk_texture_backward_workspace(), "its size query");
    if (!PyArg_ParseTuple(args, "OO(iii)", &tensors, &stream, &size.width, &size.height,
                          &size.channels) ||
        begin(&call, size, tensors, stream) < 0 || read_grids(&call, size, &job.texture) < 0) {
        return NULL;
    }
    const lk_tensor *t = call.tensors;
    job.texture.taps = t[TAPS].data;
    job.texture.weight_dtype = LK_FLOAT32;
    job.texture.weights = t[WEIGHTS].data;
    job.texture.biases = t[BIASES].data;
    job.output_gradient = lk_image_of(&t[GRADIENT]);
    job.fine_gradient = t[TO_FINE].data;
    job.coarse_gradient = t[TO_COARSE].data;
    job.parameter_gradient = t[TO_REST].data;
    job.workspace = t[WORKSPACE].data;
    lk_status status;
    LK_WITHOUT_GIL(status = lk_texture_backward(&job, call.target));
    return lk_call_end(&call, status);
}

static PyObject *statistics(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { SOURCE, SUMMARIES, COUNT };
    static const lk_arg table[COUNT] = {
        [SOURCE] = {"material", LK_IMAGE_TYPES, IMAGE_DIMS, LK_STRIDED},
        [SUMMARIES] = {"summaries",
                       LK_TYPE(LK_FLOAT64),
                       {LK_FIXED(LK_STATISTICS_BANDS), LK_NAMED("C"), LK_FIXED(4)},
                       LK_OUTPUT},
    };
    PyObject *tensors, *stream;
    texture_size size;
    lk_call call = {.name = "compress", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OO(iii)", &tensors, &stream, &size.width, &size.height,
                          &size.channels) ||
        begin(&call, size, tensors, stream) < 0) {
        return NULL;
    }
    const lk_texture_statistics_args job = {.width = size.width,
                                            .height = size.height,
                                            .channels = size.channels,
                                            .source = lk_image_of(&call.tensors[SOURCE]),
                                            .summaries = call.tensors[SUMMARIES].data};
    lk_status status;
    LK_WITHOUT_GIL(status = lk_texture_statistics(&job, call.target));
    return lk_call_end(&call, status);
}

static PyObject *train_workspace(PyObject *Py_UNUSED(module), PyObject *args) {
    lk_texture_train_args job = {0};
    if (!PyArg_ParseTuple(args, "iiii", &job.width, &job.height, &job.fine_features,
                          &job.coarse_features)) {
        return NULL;
    }
    if ((unsigned)job.width > LK_TEXTURE_MAX_SIZE || (unsigned)job.height > LK_TEXTURE_MAX_SIZE ||
        (unsigned)job.fine_features > LK_FINE_INPUTS ||
        (unsigned)job.coarse_features > LK_COARSE_INPUTS) {
        return PyErr_Format(PyExc_ValueError, "the size or the number of features is out of range");
    }
    return PyLong_FromSize_t(lk_texture_train_workspace(&job));
}

static bool is_schedule(PyArrayObject *schedule, const lk_texture_train_args *job) {
    const int tiles =
        lk_ceil_div(job->width, LK_COARSE_CELL) * lk_ceil_div(job->height, LK_COARSE_CELL);
    const int64_t columns = sizeof(lk_schedule_entry) / sizeof(float);
    return PyArray_NDIM(schedule) == 2 &&
           lk_host_floats((PyObject *)schedule, PyArray_DIM(schedule, 0), columns) &&
           job->first_step >= 0 && PyArray_DIM(schedule, 0) < INT_MAX - job->first_step &&
           job->steps_per_epoch <= tiles &&
           job->steps_per_epoch >= lk_ceil_div(tiles, LK_MAX_STEP_TILES);
}

static PyObject *train(PyObject *Py_UNUSED(module), PyObject *args) {
    enum {
        FINE,
        COARSE,
        SOURCE,
        RANGES,
        GAINS,
        PARAMETERS,
        MOMENTS,
        BASIS,
        HISTORY,
        TOTALS,
        WORKSPACE,
        COUNT
    };
    static const lk_arg table[COUNT] = {
        [FINE] = {"the fine grid", BYTES, FINE_DIMS, LK_OUTPUT},
        [COARSE] = {"the coarse grid", BYTES, COARSE_DIMS, LK_OUTPUT},
        [SOURCE] = {"material", LK_IMAGE_TYPES, IMAGE_DIMS, LK_STRIDED},
        [RANGES] = {"ranges", F32, RANGES_DIMS},
        [GAINS] = {"gains", F32, {LK_NAMED("C")}},
        [PARAMETERS] = {"parameters", F32, {LK_FIXED(LK_PARAMETERS)}, LK_OUTPUT},
        [MOMENTS] = {"moments", F32, {LK_FIXED(2), LK_FIXED(LK_PARAMETERS)}, LK_OUTPUT},
        [BASIS] = {"basis", F32, {LK_FIXED(LK_LAYERS), LK_FIXED(LK_BASIS), LK_FIXED(LK_BASIS)}},
        [HISTORY] = {"history",
                     F32,
                     {LK_FIXED(LK_GRADIENT_HISTORY), LK_FIXED(LK_PARAMETERS)},
                     LK_OUTPUT},
        [TOTALS] = {"totals", LK_TYPE(LK_FLOAT64), {LK_FIXED(4)}, LK_OUTPUT},
        [WORKSPACE] = {"workspace", BYTES, {LK_NAMED("bytes")}, LK_OUTPUT},
    };
    PyObject *tensors, *stream;
    PyArrayObject *schedule;
    texture_size size;
    lk_texture grids;
    unsigned long long seed;
    lk_texture_train_args job;
    lk_call call = {.name = "compress", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OO(iii)iKiiO!(ff)(ff)", &tensors, &stream, &size.width,
                          &size.height, &size.channels, &job.mask_channel, &seed, &job.first_step,
                          &job.steps_per_epoch, &PyArray_Type, &schedule,
                          &job.network_betas.momentum, &job.network_betas.variance,
                          &job.latent_betas.momentum, &job.latent_betas.variance) ||
        begin(&call, size, tensors, stream) < 0 || read_grids(&call, size, &grids) < 0) {
        return NULL;
    }
    const lk_tensor *t = call.tensors;
    job.width = size.width;
    job.height = size.height;
    job.channels = size.channels;
    job.fine_features = grids.fine_features;
    job.coarse_features = grids.coarse_features;
    if (!is_mask_channel(job.mask_channel, size) || !is_schedule(schedule, &job) ||
        (size_t)t[WORKSPACE].shape[0] < lk_texture_train_workspace(&job)) {
        return lk_call_refuse(&call,
                              "the mask channel, schedule or workspace does not fit the size");
    }
    job.source = lk_image_of(&t[SOURCE]);
    job.ranges = t[RANGES].data;
    job.gains = t[GAINS].data;
    job.parameters = t[PARAMETERS].data;
    job.moments = t[MOMENTS].data;
    job.basis = t[BASIS].data;
    job.history = t[HISTORY].data;
    job.totals = t[TOTALS].data;
    job.fine_codes = t[FINE].data;
    job.coarse_codes = t[COARSE].data;
    job.workspace = t[WORKSPACE].data;
    job.seed = seed;
    job.steps = (int)PyArray_DIM(schedule, 0);
    job.schedule = PyArray_DATA(schedule);
    lk_status status;
    LK_WITHOUT_GIL(status = lk_texture_train(&job, call.target));
    return lk_call_end(&call, status);
}

static PyObject *backward_workspace(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    return PyLong_FromSize_t(lk_texture_backward_workspace());
}

static PyMethodDef functions[] = {
    {"texture_decode", decode, METH_VARARGS, NULL},
    {"texture_backward", backward, METH_VARARGS, NULL},
    {"texture_backward_workspace", backward_workspace, METH_NOARGS, NULL},
    {"texture_statistics", statistics, METH_VARARGS, NULL},
    {"texture_train", train, METH_VARARGS, NULL},
    {"texture_train_workspace", train_workspace, METH_VARARGS, NULL},
    {0},
};

int lk_add_textures(PyObject *module) {
    return PyModule_AddIntConstant(module, "GRADIENT_HISTORY", LK_GRADIENT_HISTORY) < 0 ||
                   PyModule_AddIntConstant(module, "STATISTICS_BANDS", LK_STATISTICS_BANDS) < 0
               ? -1
               : PyModule_AddFunctions(module, functions);
}
