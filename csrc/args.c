#include "args.h"

typedef struct {
    char characters[512];
    size_t length;
} text;

__attribute__((format(printf, 2, 3))) static void append(text *to, const char *format, ...) {
    va_list values;
    va_start(values, format);
    PyOS_vsnprintf(to->characters + to->length, sizeof to->characters - to->length, format, values);
    va_end(values);
    to->length = strlen(to->characters);
}

static void append_list(text *to, const int64_t *values, int count) {
    append(to, "[");
    for (int i = 0; i < count; i++) {
        append(to, "%s%lld", i ? ", " : "", (long long)values[i]);
    }
    append(to, "]");
}

void lk_name_size(lk_sizes *sizes, const char *name, int64_t size, const char *origin) {
    sizes->entries[sizes->count].name = name;
    sizes->entries[sizes->count].origin = origin;
    sizes->entries[sizes->count++].size = size;
}

/* The entry for `name`, or -1. */
static int find_size(const lk_sizes *sizes, const char *name) {
    int i = sizes->count - 1;
    while (i >= 0 &&
           (*sizes->entries[i].name != *name || strcmp(sizes->entries[i].name, name) != 0)) {
        i--;
    }
    return i;
}

static int rank_of(const lk_arg *arg) {
    int rank = 0;
    while (rank < LK_MAX_ARG_RANK && (arg->dims[rank].name || arg->dims[rank].size)) {
        rank++;
    }
    return rank;
}

/* How many leading axes may be absent. */
static int optional_axes(const lk_arg *arg) {
    return arg->flags & LK_BROADCAST ? rank_of(arg) - 1 : arg->flags & LK_BATCHED ? 1 : 0;
}

static void add_absent_axes(lk_tensor *tensor, int rank) {
    const int absent = rank - tensor->rank;
    for (int axis = rank - 1; axis >= 0; axis--) {
        tensor->shape[axis] = axis < absent ? 1 : tensor->shape[axis - absent];
        tensor->strides[axis] = axis < absent ? 0 : tensor->strides[axis - absent];
    }
    tensor->rank = rank;
    tensor->absent_axes = absent;
}

static bool matches(const lk_arg *arg, const lk_tensor *tensor, lk_sizes *sizes) {
    const bool typed = arg->dtypes & LK_TYPE(tensor->dtype);
    if (arg->flags & LK_ANY_SHAPE) {
        return typed;
    }
    const int absent = rank_of(arg) - tensor->rank;
    if (!typed || absent < 0 || absent > optional_axes(arg)) {
        return false;
    }
    for (int axis = 0; axis < tensor->rank; axis++) {
        const lk_dim dim = arg->dims[absent + axis];
        const int known = dim.name ? find_size(sizes, dim.name) : -1;
        if (dim.name && known < 0) {
            lk_name_size(sizes, dim.name, tensor->shape[axis], arg->name);
        } else if (tensor->shape[axis] != (dim.name ? sizes->entries[known].size : dim.size)) {
            return false;
        }
    }
    return true;
}

/* "must be float32 [N] with N=1000 (from centers), got float64 [999]" */
static int refuse_mismatch(const lk_arg *arg, const lk_tensor *tensor, const lk_sizes *sizes) {
    text message = {0};
    const char *joint = "must be ";
    for (int dtype = 0; dtype < LK_DTYPE_COUNT; dtype++) {
        if (arg->dtypes & LK_TYPE(dtype)) {
            append(&message, "%s%s", joint, lk_dtypes[dtype].name);
            joint = __builtin_popcount(arg->dtypes >> dtype) == 2 ? " or " : ", ";
        }
    }
    /* Axes that may be absent are shown only if they seem to have been meant. */
    const int first = lk_min(lk_max(rank_of(arg) - tensor->rank, 0), optional_axes(arg));
    for (int axis = first; axis < rank_of(arg); axis++) {
        append(&message, axis > first ? ", " : " [");
        if (arg->dims[axis].name) {
            append(&message, "%s", arg->dims[axis].name);
        } else {
            append(&message, "%lld", (long long)arg->dims[axis].size);
        }
    }
    append(&message, first < rank_of(arg) ? "]" : "");
    const char *origin = NULL;
    for (int axis = first; axis < rank_of(arg); axis++) {
        const int known = arg->dims[axis].name ? find_size(sizes, arg->dims[axis].name) : -1;
        if (known >= 0 && sizes->entries[known].origin != arg->name) {
            if (origin && strcmp(origin, sizes->entries[known].origin) != 0) {
                append(&message, " (from %s)", origin);
            }
            append(&message, "%s%s=%lld", origin ? ", " : " with ", sizes->entries[known].name,
                   (long long)sizes->entries[known].size);
            origin = sizes->entries[known].origin;
        }
    }
    if (origin) {
        append(&message, " (from %s)", origin);
    }
    char dtype[32];
    lk_name_dlpack_type(dtype, sizeof dtype, tensor->type);
    append(&message, ", got %s ", dtype);
    append_list(&message, tensor->shape, tensor->rank);
    return lk_refuse(message.characters);
}

int64_t lk_element_count(const lk_tensor *tensor) {
    int64_t count = 1;
    for (int axis = tensor->rank - 1; axis >= 0; axis--) { /* the order in which it was checked */
        count *= tensor->shape[axis];
    }
    return count;
}

static bool is_empty(const lk_tensor *tensor) {
    return lk_element_count(tensor) == 0;
}

/* The addresses [begin, end) that a tensor touches. Returns false if they overflow. */
static bool find_extent(const lk_tensor *tensor, int64_t *begin, int64_t *end) {
    const int64_t bytes = tensor->type.bits / 8;
    *begin = (int64_t)(intptr_t)tensor->data;
    bool overflow = __builtin_add_overflow(*begin, bytes, end);
    for (int axis = 0; axis < tensor->rank; axis++) {
        int64_t reach = 0;
        overflow |= __builtin_mul_overflow(tensor->shape[axis] - 1, tensor->strides[axis], &reach);
        overflow |= __builtin_mul_overflow(reach, bytes, &reach);
        int64_t *side = reach < 0 ? begin : end;
        overflow |= __builtin_add_overflow(*side, reach, side);
    }
    return !overflow && *begin > 0;
}

static int check_layout(const lk_arg *arg, const lk_tensor *tensor) {
    int64_t row_major = 1;
    for (int axis = tensor->rank - 1; axis >= 0 && !(arg->flags & LK_STRIDED); axis--) {
        const int64_t stride = tensor->strides[axis];
        const bool pitched = axis == 0 && (arg->flags & LK_PITCHED);
        const bool fits =
            pitched ? stride >= row_major || stride <= -row_major : stride == row_major;
        if (!fits && tensor->shape[axis] > 1) {
            text message = {0};
            append(&message, "must %s, got strides ",
                   arg->flags & LK_PITCHED ? "have contiguous rows that do not overlap"
                                           : "be contiguous");
            append_list(&message, tensor->strides, tensor->rank);
            return lk_refuse(message.characters);
        }
        row_major *= tensor->shape[axis];
    }
    return 0;
}

int lk_check_argument(const lk_arg *arg, lk_tensor *tensor, lk_sizes *sizes) {
    if (!matches(arg, tensor, sizes)) {
        return refuse_mismatch(arg, tensor, sizes);
    }
    if (!(arg->flags & LK_ANY_SHAPE)) {
        add_absent_axes(tensor, rank_of(arg));
    }
    if ((arg->flags & LK_OUTPUT) && !tensor->writable) {
        return lk_refuse("must be writable, got a read-only, immutable or copied array");
    }
    if (is_empty(tensor)) {
        return 0;
    }
    int64_t begin, end;
    if (!tensor->data) {
        return lk_refuse("has no memory behind it, as fake and meta tensors have not");
    }
    if (!find_extent(tensor, &begin, &end)) {
        return lk_refuse("has strides that reach outside the address space");
    }
    if (!lk_is_aligned(tensor->data, tensor->type.bits / 8)) {
        return lk_refuse("must be aligned to its element size");
    }
    return check_layout(arg, tensor);
}

int lk_check_apart(const lk_tensor *output, const lk_tensor *other, const char *other_name) {
    int64_t begin, end, other_begin, other_end;
    if (is_empty(output) || is_empty(other)) {
        return 0;
    }
    find_extent(output, &begin, &end);
    find_extent(other, &other_begin, &other_end);
    if (begin < other_end && other_begin < end) {
        PyErr_Format(PyExc_ValueError, "must not overlap the memory of %s", other_name);
        return -1;
    }
    return 0;
}

lk_image lk_image_of(const lk_tensor *tensor) {
    return (lk_image){.data = tensor->data,
                      .dtype = tensor->dtype,
                      .row_stride = tensor->strides[0],
                      .texel_stride = tensor->strides[1],
                      .channel_stride = tensor->strides[2]};
}

bool lk_is_workspace(const lk_tensor *tensor, size_t bytes) {
    return (size_t)tensor->shape[0] >= bytes && lk_is_aligned(tensor->data, 16);
}

void *lk_host_floats(PyObject *object, int64_t rows, int64_t columns) {
    PyArrayObject *array = (PyArrayObject *)object;
    const bool fits = PyArray_Check(object) && PyArray_TYPE(array) == NPY_FLOAT32 &&
                      PyArray_ISCARRAY_RO(array) && PyArray_NDIM(array) == 2 &&
                      PyArray_DIM(array, 0) == rows && PyArray_DIM(array, 1) == columns;
    return fits ? PyArray_DATA(array) : NULL;
}
