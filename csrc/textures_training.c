/* Bindings that make a texture: preparing its source, and training. */
#include "texture_args.h"

static bool is_image(const lk_tensor *image) {
    return lk_element_count(image) > 0 && image->shape[0] <= LK_TEXTURE_MAX_SIZE &&
           image->shape[1] <= LK_TEXTURE_MAX_SIZE && image->shape[2] <= LK_TEXTURE_CHANNELS;
}

static PyObject *refuse_size(lk_call *call) {
    return lk_call_refuse(call, "%s must be 1 to %d a side, with 1 to %d channels",
                          call->args[0].name, LK_TEXTURE_MAX_SIZE, LK_TEXTURE_CHANNELS);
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
    lk_call call = {.name = "compress", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OO", &tensors, &stream) ||
        lk_call_begin(&call, tensors, stream) < 0) {
        return NULL;
    }
    const lk_tensor *source = &call.tensors[SOURCE];
    if (!is_image(source)) {
        return refuse_size(&call);
    }
    const lk_texture_statistics_args job = {.width = (int)source->shape[1],
                                            .height = (int)source->shape[0],
                                            .channels = (int)source->shape[2],
                                            .source = lk_image_of(source),
                                            .summaries = call.tensors[SUMMARIES].data};
    lk_status status;
    LK_WITHOUT_GIL(status = lk_texture_statistics(&job, call.target));
    return lk_call_end(&call, status);
}

/* The result goes to the texels of `out` from `first_texel` on, whatever the shape of `out`. */
static PyObject *prepare(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { SOURCE, OUT, LIMITED, COUNT };
    static const lk_arg table[COUNT] = {
        [SOURCE] = {"source", LK_IMAGE_TYPES, IMAGE_DIMS, LK_STRIDED},
        [OUT] = {"out", LK_IMAGE_TYPES, .flags = LK_ANY_SHAPE | LK_OUTPUT | LK_IN_PLACE},
        [LIMITED] = {"limited", LK_TYPE(LK_INT64), {LK_FIXED(1)}, LK_OUTPUT | LK_OPTIONAL},
    };
    PyObject *tensors, *stream;
    lk_texture_prepare_args job;
    int halve, first_texel;
    lk_call call = {.name = "prepare", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OO(II)pi", &tensors, &stream, &job.curves.hdr, &job.curves.srgb,
                          &halve, &first_texel) ||
        lk_call_begin(&call, tensors, stream) < 0) {
        return NULL;
    }
    const lk_tensor *source = &call.tensors[SOURCE], *out = &call.tensors[OUT];
    if (!is_image(source)) {
        return refuse_size(&call);
    }
    job.width = (int)source->shape[1];
    job.height = (int)source->shape[0];
    job.channels = (int)source->shape[2];
    job.halve = halve;
    const int64_t texels = (int64_t)lk_max(job.width >> halve, 1) * lk_max(job.height >> halve, 1);
    if (out->dtype != source->dtype || first_texel < 0 ||
        lk_element_count(out) < (first_texel + texels) * job.channels) {
        return lk_call_refuse(&call, "out must have the source's dtype, and room for the result");
    }
    job.source = lk_image_of(source);
    job.out = (lk_image){.dtype = out->dtype};
    job.out.data =
        (char *)out->data + (int64_t)first_texel * job.channels * lk_sample_bytes(out->dtype);
    job.limited = call.tensors[LIMITED].data;
    lk_status status;
    LK_WITHOUT_GIL(status = lk_texture_prepare(&job, call.target));
    return lk_call_end(&call, status);
}

static PyObject *train_workspace(PyObject *Py_UNUSED(module), PyObject *layout) {
    lk_texture texture;
    return lk_parse_texture(layout, &texture)
               ? PyLong_FromSize_t(lk_texture_train_workspace(&texture.chain))
               : NULL;
}

static bool is_schedule(PyArrayObject *schedule, const lk_texture_train_args *job) {
    const int tiles = lk_chain_tiles(&job->chain);
    const int64_t columns = sizeof(lk_schedule_entry) / sizeof(float);
    return PyArray_NDIM(schedule) == 2 &&
           lk_host_floats((PyObject *)schedule, PyArray_DIM(schedule, 0), columns) &&
           job->first_step >= 0 && PyArray_DIM(schedule, 0) < INT_MAX - job->first_step &&
           job->steps_per_epoch <= tiles &&
           job->steps_per_epoch >= lk_ceil_div(tiles, LK_MAX_STEP_TILES);
}

static bool is_loss(lk_loss loss, int channels) {
    return loss.mask_channel >= (loss.ignore_masked ? 0 : -1) && loss.mask_channel < channels;
}

static PyObject *train(PyObject *Py_UNUSED(module), PyObject *args) {
    enum {
        CODES,
        SOURCE,
        MIPS,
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
        [CODES] = {"latents", BYTES, {LK_NAMED("N")}, LK_OUTPUT},
        [SOURCE] = {"material", LK_IMAGE_TYPES, IMAGE_DIMS, LK_STRIDED},
        [MIPS] = {"mips", LK_IMAGE_TYPES, {LK_NAMED("M"), LK_NAMED("C")}, LK_OPTIONAL},
        [RANGES] = {"ranges", F32, RANGES_DIMS},
        [GAINS] = {"gains", F32, {LK_NAMED("C")}},
        [PARAMETERS] = {"parameters", F32, {LK_FIXED(LK_PARAMETERS)}, LK_OUTPUT},
        [MOMENTS] = {"moments", F32, {LK_FIXED(2), LK_FIXED(LK_PARAMETERS)}, LK_OUTPUT},
        [BASIS] = {"basis", F32, {LK_FIXED(LK_LAYERS), LK_FIXED(LK_BASIS), LK_FIXED(LK_BASIS)}},
        [HISTORY] = {"history",
                     F32,
                     {LK_FIXED(LK_GRADIENT_HISTORY), LK_FIXED(LK_PARAMETERS)},
                     LK_OUTPUT},
        [TOTALS] = {"totals",
                    LK_TYPE(LK_FLOAT64),
                    {LK_FIXED(LK_MAX_LEVELS + 1), LK_FIXED(2)},
                    LK_OUTPUT},
        [WORKSPACE] = {"workspace", BYTES, {LK_NAMED("bytes")}, LK_OUTPUT},
    };
    PyObject *tensors, *stream, *mip_weights;
    PyArrayObject *schedule;
    lk_texture texture;
    unsigned long long seed;
    int ignore_masked;
    lk_texture_train_args job = {0};
    lk_call call = {.name = "compress", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OOO&(ipf)OKiiO!(ff)", &tensors, &stream, lk_parse_texture,
                          &texture, &job.loss.mask_channel, &ignore_masked, &job.loss.mask_margin,
                          &mip_weights, &seed, &job.first_step, &job.steps_per_epoch, &PyArray_Type,
                          &schedule, &job.network_betas.momentum, &job.network_betas.variance)) {
        return NULL;
    }
    job.chain = texture.chain;
    job.channels = texture.channels;
    job.loss.ignore_masked = ignore_masked;
    lk_name_image(&call, job.chain.mips[0].width, job.chain.mips[0].height, job.channels);
    lk_name_size(&call.sizes, "N", job.chain.code_bytes, ORIGIN);
    lk_name_size(&call.sizes, "M", job.chain.mip_texels, ORIGIN);
    if (lk_call_begin(&call, tensors, stream) < 0) {
        return NULL;
    }
    const lk_tensor *t = call.tensors;
    const float *weights = lk_host_floats(mip_weights, 1, LK_MAX_LEVELS - 1);
    const bool has_mips = t[MIPS].object && t[MIPS].dtype == t[SOURCE].dtype;
    if (!weights || has_mips != (job.chain.levels > 1) || !is_loss(job.loss, job.channels) ||
        !is_schedule(schedule, &job) ||
        !lk_is_workspace(&t[WORKSPACE], lk_texture_train_workspace(&job.chain))) {
        return lk_call_refuse(&call, "the mips, loss, schedule or workspace do not fit the layout");
    }
    memcpy(job.mip_weights, weights, sizeof job.mip_weights);
    job.source = lk_image_of(&t[SOURCE]);
    job.mips = t[MIPS].data;
    job.ranges = t[RANGES].data;
    job.loss.gains = t[GAINS].data;
    job.parameters = t[PARAMETERS].data;
    job.moments = t[MOMENTS].data;
    job.basis = t[BASIS].data;
    job.history = t[HISTORY].data;
    job.totals = t[TOTALS].data;
    job.codes = t[CODES].data;
    job.workspace = t[WORKSPACE].data;
    job.seed = seed;
    job.steps = (int)PyArray_DIM(schedule, 0);
    job.schedule = PyArray_DATA(schedule);
    lk_status status;
    LK_WITHOUT_GIL(status = lk_texture_train(&job, call.target));
    return lk_call_end(&call, status);
}

static PyMethodDef functions[] = {
    {"texture_statistics", statistics, METH_VARARGS, NULL},
    {"texture_prepare", prepare, METH_VARARGS, NULL},
    {"texture_train", train, METH_VARARGS, NULL},
    {"texture_train_workspace", train_workspace, METH_O, NULL},
    {0},
};

int lk_add_texture_training(PyObject *module) {
    return PyModule_AddIntConstant(module, "GRADIENT_HISTORY", LK_GRADIENT_HISTORY) < 0 ||
                   PyModule_AddIntConstant(module, "STATISTICS_BANDS", LK_STATISTICS_BANDS) < 0
               ? -1
               : PyModule_AddFunctions(module, functions);
}
