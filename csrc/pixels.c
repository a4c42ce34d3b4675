/* Bindings of the pixel formats. Each takes (tensors, stream, ...): see _native.pyi. */
#include "call.h"

#include "core/random.h"
#include "pixels/pixels.h"

enum { UNSTATED = -1 };

/* The argument for a plane, or one without a name if `format` is no plane's. */
static lk_arg plane_argument(int format) {
    switch (format) {
    case LK_RGBA16F:
        return (lk_arg){"color", F16, {LK_NAMED("H"), LK_NAMED("W"), LK_FIXED(4)}, LK_PITCHED};
    case LK_RG16F:
        return (lk_arg){"motion", F16, {LK_NAMED("H"), LK_NAMED("W"), LK_FIXED(2)}, LK_PITCHED};
    case LK_R32F:
        return (lk_arg){"depth", F32, {LK_NAMED("H"), LK_NAMED("W")}, LK_PITCHED};
    default:
        return (lk_arg){0};
    }
}

static lk_frame frame_of(const lk_tensor *tensor, lk_format format) {
    return (lk_frame){tensor->data, tensor->strides[0] * (tensor->type.bits / 8), format};
}

static bool is_tight(const lk_frame *frame, int64_t width) {
    return frame->pitch == width * lk_format_bytes(frame->format);
}

/* Makes one long row of rows that touch, so that only its end is ragged. */
static void join_rows(int64_t *width, int *height) {
    *width *= *height;
    *height = 1;
}

typedef struct {
    long long width, height, pitch; /* each may be UNSTATED */
} extent;

/* Completes `size` and checks that `packed` holds it. `padded` lets its rows be longer than the
   frame's. On failure it has raised and released the call. */
static int fit_frame(lk_call *call, int packed, lk_format format, bool padded, extent *size) {
    const lk_tensor *tensor = &call->tensors[packed];
    const char *name = call->args[packed].name;
    const long long bytes = lk_format_bytes(format);
    const long long rows = tensor->shape[0], length = tensor->shape[1];
    const bool flat = tensor->absent_axes > 0;
    if (size->width == UNSTATED) {
        if (flat || length % bytes != 0) {
            lk_call_refuse(call,
                           flat ? "%s is a flat buffer, so size=(width, height) is needed"
                                : "%s has rows of %lld bytes, which are not whole pixels of %lld; "
                                  "if they are padded, give size=(width, height)",
                           name, length, bytes);
            return -1;
        }
        *size = (extent){length / bytes, rows, size->pitch};
    }
    const long long row = size->width * bytes;
    const long long pitch = !flat                     ? tensor->strides[0]
                            : size->pitch == UNSTATED ? row
                                                      : size->pitch;
    if (size->height > LK_MAX_FRAME_ROWS) {
        lk_call_refuse(call, "a frame has at most %d rows, got %lld", LK_MAX_FRAME_ROWS,
                       size->height);
    } else if (!flat && size->pitch != UNSTATED) {
        lk_call_refuse(call, "pitch is for a flat buffer, but %s has rows of its own", name);
    } else if (!flat && (rows != size->height || (padded ? length < row : length != row))) {
        lk_call_refuse(call, "%s must be [%lld, %s%lld] for %lld x %lld pixels, got [%lld, %lld]",
                       name, size->height, padded ? "at least " : "", row, size->width,
                       size->height, rows, length);
    } else if (flat && pitch < row) {
        lk_call_refuse(call, "pitch must be at least %lld bytes for %lld pixels, got %lld", row,
                       size->width, pitch);
    } else if (flat && row && size->height &&
               (length < row || (length - row) / pitch < size->height - 1)) {
        lk_call_refuse(
            call, "%s is too small for %lld rows of %lld bytes at a pitch of %lld: it has %lld",
            name, size->height, row, pitch, length);
    } else {
        size->pitch = pitch;
        return 0;
    }
    return -1;
}

static PyObject *convert(lk_call *call, lk_convert_args job) {
    lk_status status = LK_OK;
    if (job.width > 0 && job.height > 0) {
        if (is_tight(&job.from, job.width) && is_tight(&job.to, job.width)) {
            join_rows(&job.width, &job.height);
        }
        LK_WITHOUT_GIL(status = LK_RUN(lk_convert_pixels, &job, call->target));
    }
    return lk_call_end(call, status);
}

static lk_arg packed_argument(const char *name, unsigned flags) {
    return (lk_arg){
        name, BYTES, {LK_NAMED("rows"), LK_NAMED("bytes")}, flags | LK_PITCHED | LK_BATCHED};
}

static bool is_image_format(int format) {
    return format >= 0 && format < LK_IMAGE_FORMATS;
}

static PyObject *decode(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { PACKED, OUT, COUNT };
    PyObject *tensors, *stream;
    int format, plane;
    extent size;
    if (!PyArg_ParseTuple(args, "OOii(LL)L", &tensors, &stream, &format, &plane, &size.width,
                          &size.height, &size.pitch)) {
        return NULL;
    }
    lk_arg table[COUNT] = {packed_argument("packed", 0), plane_argument(plane)};
    if (!is_image_format(format) || !table[OUT].name) {
        return PyErr_Format(PyExc_ValueError, "decode: no such format or plane");
    }
    table[OUT].name = "out";
    table[OUT].flags |= LK_OUTPUT;
    lk_call call = {.name = "decode", .args = table, .count = COUNT};
    if (lk_call_begin(&call, tensors, stream) < 0 ||
        fit_frame(&call, PACKED, format, true, &size) < 0) {
        return NULL;
    }
    const lk_tensor *out = &call.tensors[OUT];
    if (out->shape[0] != size.height || out->shape[1] != size.width) {
        return lk_call_refuse(&call, "out must have %lld x %lld pixels, got %lld x %lld",
                              size.width, size.height, (long long)out->shape[1],
                              (long long)out->shape[0]);
    }
    return convert(&call, (lk_convert_args){.from = {call.tensors[PACKED].data, size.pitch, format},
                                            .to = frame_of(out, plane),
                                            .width = size.width,
                                            .height = (int)size.height});
}

static PyObject *encode(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { PLANE, OUT, COUNT };
    PyObject *tensors, *stream;
    int format;
    long long pitch;
    if (!PyArg_ParseTuple(args, "OOiL", &tensors, &stream, &format, &pitch)) {
        return NULL;
    }
    if (!is_image_format(format)) {
        return PyErr_Format(PyExc_ValueError, "encode: no such format");
    }
    const lk_arg table[COUNT] = {plane_argument(lk_plane_of(format)),
                                 packed_argument("out", LK_OUTPUT)};
    lk_call call = {.name = "encode", .args = table, .count = COUNT};
    if (lk_call_begin(&call, tensors, stream) < 0) {
        return NULL;
    }
    const lk_tensor *plane = &call.tensors[PLANE];
    extent size = {plane->shape[1], plane->shape[0], pitch};
    if (fit_frame(&call, OUT, format, false, &size) < 0) {
        return NULL;
    }
    return convert(&call, (lk_convert_args){.from = frame_of(plane, lk_plane_of(format)),
                                            .to = {call.tensors[OUT].data, size.pitch, format},
                                            .width = size.width,
                                            .height = (int)size.height});
}

static PyObject *count_nonfinite(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { COLOR, OUT, COUNT };
    const lk_arg table[COUNT] = {plane_argument(LK_RGBA16F),
                                 {"out", LK_TYPE(LK_INT64), {LK_FIXED(2)}, LK_OUTPUT}};
    PyObject *tensors, *stream;
    int accumulate;
    lk_call call = {.name = "count_nonfinite", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OOp", &tensors, &stream, &accumulate) ||
        lk_call_begin(&call, tensors, stream) < 0) {
        return NULL;
    }
    const lk_tensor *color = &call.tensors[COLOR];
    if (color->shape[0] > LK_MAX_FRAME_ROWS) {
        return lk_call_refuse(&call, "a frame has at most %d rows, got %lld", LK_MAX_FRAME_ROWS,
                              (long long)color->shape[0]);
    }
    lk_nonfinite_args job = {.color = frame_of(color, LK_RGBA16F),
                             .width = color->shape[1],
                             .height = (int)color->shape[0],
                             .counts = call.tensors[OUT].data};
    if (is_tight(&job.color, job.width)) {
        join_rows(&job.width, &job.height);
    }
    lk_status status = accumulate ? LK_OK : lk_zero(job.counts, 2 * sizeof(int64_t), call.target);
    if (status == LK_OK && lk_element_count(color) > 0) {
        LK_WITHOUT_GIL(status = LK_RUN(lk_count_nonfinite, &job, call.target));
    }
    return lk_call_end(&call, status);
}

/* The call's tensors all have the first one's shape; they convert as one row. */
static PyObject *convert_values(lk_call *call, lk_convert_args job) {
    const lk_tensor *first = &call->tensors[0];
    for (int i = 1; i < call->count; i++) {
        const lk_tensor *other = &call->tensors[i];
        if (other->object &&
            (other->rank != first->rank ||
             memcmp(other->shape, first->shape, first->rank * sizeof(int64_t)) != 0)) {
            return lk_call_refuse(call, "%s must have the shape of %s", call->args[i].name,
                                  call->args[0].name);
        }
    }
    job.from.data = first->data;
    job.to.data = call->tensors[1].data;
    job.width = lk_element_count(first);
    job.height = 1;
    return convert(call, job);
}

static lk_format format_of(const lk_tensor *values) {
    return values->dtype == LK_FLOAT16 ? LK_R16F : LK_R32F;
}

static PyObject *to_fp8(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { VALUES, OUT, NOISE, COUNT };
    static const lk_arg table[COUNT] = {
        [VALUES] = {"values", F16 | F32, .flags = LK_ANY_SHAPE},
        [OUT] = {"out", FP8, .flags = LK_ANY_SHAPE | LK_OUTPUT},
        [NOISE] = {"dither", LK_TYPE(LK_UINT16), .flags = LK_ANY_SHAPE | LK_OPTIONAL},
    };
    PyObject *tensors, *stream;
    int dithered;
    unsigned long long seed;
    lk_call call = {.name = "to_fp8", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OOpK", &tensors, &stream, &dithered, &seed) ||
        lk_call_begin(&call, tensors, stream) < 0) {
        return NULL;
    }
    return convert_values(&call, (lk_convert_args){.from.format = format_of(&call.tensors[VALUES]),
                                                   .to.format = dithered ? LK_FP8_DITHERED : LK_FP8,
                                                   .noise = call.tensors[NOISE].data,
                                                   .key = lk_random_key(seed, 0)});
}

static PyObject *from_fp8(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { CODES, OUT, COUNT };
    static const lk_arg table[COUNT] = {
        [CODES] = {"codes", FP8, .flags = LK_ANY_SHAPE},
        [OUT] = {"out", F16 | F32, .flags = LK_ANY_SHAPE | LK_OUTPUT},
    };
    PyObject *tensors, *stream;
    lk_call call = {.name = "from_fp8", .args = table, .count = COUNT};
    if (!PyArg_ParseTuple(args, "OO", &tensors, &stream) ||
        lk_call_begin(&call, tensors, stream) < 0) {
        return NULL;
    }
    return convert_values(&call, (lk_convert_args){.from.format = LK_FP8,
                                                   .to.format = format_of(&call.tensors[OUT])});
}

static PyMethodDef functions[] = {
    {"pixels_decode", decode, METH_VARARGS, NULL},
    {"pixels_encode", encode, METH_VARARGS, NULL},
    {"pixels_count_nonfinite", count_nonfinite, METH_VARARGS, NULL},
    {"pixels_to_fp8", to_fp8, METH_VARARGS, NULL},
    {"pixels_from_fp8", from_fp8, METH_VARARGS, NULL},
    {0},
};

int lk_add_pixels(PyObject *module) {
    return PyModule_AddFunctions(module, functions);
}
