/* Bindings that read a texture: decoding, sampling and their gradients. */
#include "texture_args.h"

#include "core/random.h"

/* Every table begins with these. */
enum { LATENTS, TAPS, OFFSETS, WEIGHTS, SCALES, BIASES, RANGES, TEXTURE_ARGS };

#define TEXTURE_TABLE(latent_types, weight_types)                                                  \
    [LATENTS] = {"latents", latent_types, {LK_NAMED("N")}},                                        \
    [TAPS] = {"taps", F32, {LK_NAMED("P"), LK_FIXED(LK_CORNERS), LK_FIXED(LK_FINE_INPUTS)}},       \
    [OFFSETS] = {"offsets", F32, {LK_NAMED("mips"), LK_FIXED(LK_WIDTH)}, LK_OPTIONAL},             \
    [WEIGHTS] = {"weights", weight_types, {LK_FIXED(LK_NEURONS), LK_FIXED(LK_WIDTH)}},             \
    [SCALES] = {"weight_scales", F32, {LK_FIXED(LK_NEURONS)}, LK_OPTIONAL},                        \
    [BIASES] = {"biases", F32, {LK_FIXED(LK_NEURONS)}},                                            \
    [RANGES] = {"ranges", F32, RANGES_DIMS, LK_OPTIONAL}
#define STORED_TEXTURE_TABLE TEXTURE_TABLE(BYTES | F32, FP8 | LK_TYPE(LK_INT8) | F16 | F32)

int lk_parse_texture(PyObject *object, void *result) {
    lk_texture *texture = result;
    lk_texture_shape shape = {.bits = LK_CODE_BITS};
    Py_ssize_t counts;
    if (!PyArg_ParseTuple(object, "iiiiiiy#|i", &shape.width, &shape.height, &texture->channels,
                          &shape.cell, &shape.levels, &shape.tap_rows, &shape.features, &counts,
                          &shape.bits)) {
        return 0;
    }
    shape.pairs = counts <= 2 * LK_MAX_LEVELS ? (int)counts / 2 : 0;
    if (texture->channels < 1 || texture->channels > LK_TEXTURE_CHANNELS ||
        !lk_texture_chain(&shape, &texture->chain)) {
        PyErr_Format(PyExc_ValueError, "no texture has the layout %R", object);
        return 0;
    }
    return 1;
}

void lk_name_image(lk_call *call, int width, int height, int channels) {
    lk_name_size(&call->sizes, "H", height, ORIGIN);
    lk_name_size(&call->sizes, "W", width, ORIGIN);
    lk_name_size(&call->sizes, "C", channels, ORIGIN);
}

/* Begins the call, and fills in the texture's tensors. On failure the call is over. */
static int begin(lk_call *call, lk_texture *texture, lk_region image, PyObject *tensors,
                 PyObject *stream) {
    const lk_chain *chain = &texture->chain;
    lk_name_image(call, image.width, image.height, texture->channels);
    lk_name_size(&call->sizes, "P", chain->tap_rows, ORIGIN);
    lk_name_size(&call->sizes, "mips", chain->levels - 1, ORIGIN);
    if (lk_call_begin(call, tensors, stream) < 0) {
        return -1;
    }
    const lk_tensor *t = call->tensors;
    texture->packed = t[LATENTS].dtype == LK_UINT8;
    const int words = lk_ceil_div(chain->code_bytes, LK_CODE_WORD);
    const bool fits = texture->packed ? t[LATENTS].shape[0] == words * LK_CODE_WORD &&
                                            lk_is_aligned(t[LATENTS].data, LK_CODE_WORD)
                                      : t[LATENTS].shape[0] == chain->latents;
    if (!fits || (chain->levels > 1 && !t[OFFSETS].object)) {
        lk_call_refuse(call, "the texture must have %d latents, and offsets for its mips",
                       chain->latents);
        return -1;
    }
    texture->latents = t[LATENTS].data;
    texture->taps = t[TAPS].data;
    texture->offsets = t[OFFSETS].data;
    texture->weight_dtype = t[WEIGHTS].dtype == LK_UINT8 ? LK_E4M3 : t[WEIGHTS].dtype;
    texture->weights = t[WEIGHTS].data;
    texture->weight_scales = t[SCALES].data;
    texture->biases = t[BIASES].data;
    texture->ranges = t[RANGES].data;
    return 0;
}

static bool is_inside(lk_region region, const lk_chain *chain) {
    return region.level >= 0 && region.level < chain->levels && lk_min(region.x, region.y) >= 0 &&
           lk_min(region.width, region.height) > 0 &&
           region.width <= chain->mips[region.level].width - region.x &&
           region.height <= chain->mips[region.level].height - region.y;
}

static PyObject *decode(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { SOURCE = TEXTURE_ARGS, OUT, MSE, COUNT };
    static const lk_arg table[COUNT] = {
        STORED_TEXTURE_TABLE,
        [SOURCE] = {"source", LK_IMAGE_TYPES, IMAGE_DIMS, LK_OPTIONAL | LK_STRIDED},
        [OUT] = {"out", LK_IMAGE_TYPES, IMAGE_DIMS, LK_OUTPUT | LK_PITCHED},
        [MSE] = {"mse", LK_TYPE(LK_FLOAT64), {LK_NAMED("C")}, LK_OUTPUT | LK_OPTIONAL},
    };
    PyObject *tensors, *stream;
    lk_texture_decode_args job = {.valid_channels = ~0u, .mask_channel = -1};
    lk_region *region = &job.region;
    lk_call call = {.args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OOO&(iiiii)(II)s|Ii", &tensors, &stream, lk_parse_texture,
                          &job.texture, &region->level, &region->x, &region->y, &region->width,
                          &region->height, &job.curves.hdr, &job.curves.srgb, &call.name,
                          &job.valid_channels, &job.mask_channel) ||
        begin(&call, &job.texture, *region, tensors, stream) < 0) {
        return NULL;
    }
    const lk_tensor *t = call.tensors;
    if (!is_inside(*region, &job.texture.chain) || !t[SOURCE].object != !t[MSE].object ||
        job.mask_channel < -1 || job.mask_channel >= job.texture.channels) {
        return lk_call_refuse(&call, "the region and the mask must exist, and source needs mse");
    }
    job.source = lk_image_of(&t[SOURCE]);
    job.out = lk_image_of(&t[OUT]);
    job.mse = t[MSE].data;
    lk_status status;
    LK_WITHOUT_GIL(status = lk_texture_decode(&job, call.target));
    return lk_call_end(&call, status);
}

/* A converter for "O&", from (lod, filter, wrap, seed). */
static int parse_samples(PyObject *object, void *result) {
    lk_samples *samples = result;
    int filter, wrap;
    unsigned long long seed;
    if (!PyArg_ParseTuple(object, "fipK", &samples->lod, &filter, &wrap, &seed)) {
        return 0;
    }
    if (filter < 0 || filter >= LK_FILTER_COUNT) {
        PyErr_Format(PyExc_ValueError, "there is no filter %d", filter);
        return 0;
    }
    samples->filter = (lk_filter)filter;
    samples->wrap = wrap;
    samples->key = lk_random_key(seed, 0);
    return 1;
}

/* Whether `tensor` has the leading axes of `uv` and then one of size `last`, or with 0 none. */
static bool follows(const lk_tensor *tensor, const lk_tensor *uv, int last) {
    const int leading = uv->rank - 1;
    return tensor->rank == leading + (last > 0) &&
           memcmp(tensor->shape, uv->shape, leading * sizeof(int64_t)) == 0 &&
           (last == 0 || tensor->shape[leading] == last);
}

/* `uv` is followed in the table by the levels of detail and the samples. On failure the call is
   over. */
static int read_samples(lk_call *call, int uv_at, int channels, lk_samples *samples) {
    const lk_tensor *uv = &call->tensors[uv_at], *lods = uv + 1, *values = uv + 2;
    if (!uv->object || uv->rank < 1 || !follows(uv, uv, 2) ||
        lk_element_count(uv) / 2 > LK_MAX_SAMPLES) {
        lk_call_refuse(call, "uv must be [..., 2], with at most %d samples", LK_MAX_SAMPLES);
    } else if (lods->object && !follows(lods, uv, 0)) {
        lk_call_refuse(call, "lod must be a number, or have the shape of uv without its last axis");
    } else if (!follows(values, uv, channels)) {
        lk_call_refuse(call, "%s must have the shape of uv, with %d channels along the last axis",
                       call->args[uv_at + 2].name, channels);
    } else {
        samples->count = (int)(lk_element_count(uv) / 2);
        samples->uv = uv->data;
        samples->lods = lods->data;
        return 0;
    }
    return -1;
}

static PyObject *sample(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { UV = TEXTURE_ARGS, LODS, OUT, COUNT };
    static const lk_arg table[COUNT] = {
        STORED_TEXTURE_TABLE,
        [UV] = {"uv", F32, .flags = LK_ANY_SHAPE},
        [LODS] = {"lod", F32, .flags = LK_ANY_SHAPE | LK_OPTIONAL},
        [OUT] = {"out", LK_IMAGE_TYPES, .flags = LK_ANY_SHAPE | LK_OUTPUT},
    };
    PyObject *tensors, *stream;
    lk_texture_sample_args job = {0};
    lk_call call = {.name = "sample", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OOO&O&(II)", &tensors, &stream, lk_parse_texture, &job.texture,
                          parse_samples, &job.samples, &job.curves.hdr, &job.curves.srgb) ||
        begin(&call, &job.texture, (lk_region){0}, tensors, stream) < 0 ||
        read_samples(&call, UV, job.texture.channels, &job.samples) < 0) {
        return NULL;
    }
    job.out = (lk_image){.data = call.tensors[OUT].data, .dtype = call.tensors[OUT].dtype};
    lk_status status;
    LK_WITHOUT_GIL(status = lk_texture_sample(&job, call.target));
    return lk_call_end(&call, status);
}

enum { TO_LATENTS = TEXTURE_ARGS, TO_PARAMETERS, WORKSPACE, BACKWARD_ARGS };

#define BACKWARD_TABLE                                                                             \
    TEXTURE_TABLE(F32, F32), [TO_LATENTS] = {"latent_gradient", F32, {LK_NAMED("N")}, LK_OUTPUT},  \
                             [TO_PARAMETERS] = {"parameter_gradient",                              \
                                                F32,                                               \
                                                {LK_FIXED(LK_PARAMETERS)},                         \
                                                LK_OUTPUT},                                        \
                             [WORKSPACE] = {"workspace", BYTES, {LK_NAMED("bytes")}, LK_OUTPUT}

static PyObject *run_backward(lk_call *call, lk_texture_backward_args *job) {
    const lk_tensor *t = call->tensors;
    if (t[SCALES].object || !lk_is_aligned(t[TO_LATENTS].data, 2 * sizeof(float)) ||
        !lk_is_workspace(&t[WORKSPACE], lk_texture_backward_workspace())) {
        return lk_call_refuse(
            call, "weights must have no scales, and the buffers must fit and be aligned");
    }
    job->latent_gradient = t[TO_LATENTS].data;
    job->parameter_gradient = t[TO_PARAMETERS].data;
    job->workspace = t[WORKSPACE].data;
    lk_status status;
    LK_WITHOUT_GIL(status = lk_texture_backward(job, call->target));
    return lk_call_end(call, status);
}

static PyObject *backward(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { GRADIENT = BACKWARD_ARGS, COUNT };
    static const lk_arg table[COUNT] = {
        BACKWARD_TABLE,
        [GRADIENT] = {"gradient", F32, IMAGE_DIMS, LK_STRIDED},
    };
    PyObject *tensors, *stream;
    lk_texture_backward_args job = {0};
    const lk_mip *top = job.texture.chain.mips;
    lk_call call = {.name = "backward", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OOO&", &tensors, &stream, lk_parse_texture, &job.texture) ||
        begin(&call, &job.texture, (lk_region){.width = top->width, .height = top->height}, tensors,
              stream) < 0) {
        return NULL;
    }
    if (!lk_chain_is_tiled(&job.texture.chain)) {
        return lk_call_refuse(&call, "the cell must be %d", LK_FINE_CELL);
    }
    job.output_gradient = lk_image_of(&call.tensors[GRADIENT]);
    return run_backward(&call, &job);
}

static PyObject *sample_backward(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { UV = BACKWARD_ARGS, LODS, GRADIENT, GAINS, TO_PLACES, COUNT };
    static const lk_arg table[COUNT] = {
        BACKWARD_TABLE,
        [UV] = {"uv", F32, .flags = LK_ANY_SHAPE},
        [LODS] = {"lod", F32, .flags = LK_ANY_SHAPE | LK_OPTIONAL},
        [GRADIENT] = {"gradient", F32, .flags = LK_ANY_SHAPE},
        [GAINS] = {"gains", F32, {LK_NAMED("C")}},
        [TO_PLACES] = {"place_gradient", F32, .flags = LK_ANY_SHAPE | LK_OUTPUT},
    };
    PyObject *tensors, *stream;
    lk_texture_backward_args job = {0};
    lk_call call = {.name = "sample", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OOO&O&(II)", &tensors, &stream, lk_parse_texture, &job.texture,
                          parse_samples, &job.samples, &job.curves.hdr, &job.curves.srgb) ||
        begin(&call, &job.texture, (lk_region){0}, tensors, stream) < 0 ||
        read_samples(&call, UV, job.texture.channels, &job.samples) < 0) {
        return NULL;
    }
    const lk_tensor *t = call.tensors;
    if (!follows(&t[TO_PLACES], &t[UV], 3)) {
        return lk_call_refuse(&call, "place_gradient must have 3 numbers for each sample");
    }
    job.output_gradient = (lk_image){.data = t[GRADIENT].data, .dtype = LK_FLOAT32};
    job.gains = t[GAINS].data;
    job.place_gradient = t[TO_PLACES].data;
    return run_backward(&call, &job);
}

static PyObject *backward_workspace(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    return PyLong_FromSize_t(lk_texture_backward_workspace());
}

static PyMethodDef functions[] = {
    {"texture_decode", decode, METH_VARARGS, NULL},
    {"texture_sample", sample, METH_VARARGS, NULL},
    {"texture_backward", backward, METH_VARARGS, NULL},
    {"texture_sample_backward", sample_backward, METH_VARARGS, NULL},
    {"texture_backward_workspace", backward_workspace, METH_NOARGS, NULL},
    {0},
};

int lk_add_textures(PyObject *module) {
    return PyModule_AddFunctions(module, functions);
}
