#include "array.h"

#include <stdlib.h>
#include <structmember.h>

#include "core/gpu.h"
#include "tensor.h"

enum { HOST_ALIGNMENT = 256 }; /* what DLPack asks for; JAX copies anything below 64 */

typedef struct {
    PyObject base;
    DLTensor tensor; /* its shape and strides point at the fields below */
    int64_t shape[LK_MAX_RANK], strides[LK_MAX_RANK];
    Py_ssize_t bytes;
    int device;
    void *written; /* an event after the last kernel that wrote here, or NULL */
} array;

static PyTypeObject *array_type;

lk_device_name lk_name_device(int device) {
    lk_device_name name = {"cpu"};
    if (device != LK_CPU) {
        PyOS_snprintf(name.text, sizeof name.text, "cuda:%d", device);
    }
    return name;
}

bool lk_is_array(PyObject *object) {
    return Py_IS_TYPE(object, array_type);
}

const DLTensor *lk_array_description(PyObject *object) {
    return &((array *)object)->tensor;
}

lk_status lk_array_wait(PyObject *object, void *stream) {
    const array *self = (array *)object;
    return self->written ? lk_stream_wait(stream, self->written) : LK_OK;
}

lk_status lk_array_mark_written(PyObject *object, void *stream) {
    /* A captured kernel has not run, and whoever launches the graph orders it. */
    return lk_stream_is_capturing(stream)
               ? LK_OK
               : lk_event_record(&((array *)object)->written, stream, false);
}

static lk_status allocate_on_gpu(array *self, const void *contents) {
    int previous;
    LK_TRY(lk_gpu_enter(self->device, &previous));
    lk_status status = lk_gpu_allocate(self->bytes, &self->tensor.data);
    if (status == LK_OK && contents) {
        status = lk_gpu_copy(self->tensor.data, contents, self->bytes, NULL);
    }
    lk_gpu_leave(previous);
    return status;
}

static int lay_out(array *self, int rank, const npy_intp *shape, PyArray_Descr *descriptor) {
    const DLDataType type = lk_dlpack_type_of(descriptor);
    if (lk_dtype_from_dlpack(type) == LK_DTYPE_COUNT || !PyArray_ISNBO(descriptor->byteorder) ||
        rank > LK_MAX_RANK) {
        PyErr_Format(PyExc_ValueError, "Array: cannot hold %d dimensions of %S", rank, descriptor);
        return -1;
    }
    self->tensor =
        (DLTensor){.device = {self->device == LK_CPU ? kDLCPU : kDLCUDA, lk_max(self->device, 0)},
                   .ndim = rank,
                   .dtype = type,
                   .shape = self->shape,
                   .strides = self->strides};
    self->bytes = type.bits / 8;
    for (int axis = rank - 1; axis >= 0; axis--) {
        self->shape[axis] = shape[axis];
        self->strides[axis] = self->bytes / (type.bits / 8);
        if (shape[axis] < 0 || __builtin_mul_overflow(self->bytes, shape[axis], &self->bytes)) {
            PyErr_SetString(PyExc_ValueError, "Array: the shape is negative or too large");
            return -1;
        }
    }
    return 0;
}

/* `contents` is host memory to copy, or NULL. */
static PyObject *create(int rank, const npy_intp *shape, PyArray_Descr *descriptor, int device,
                        const void *contents) {
    array *self = (array *)PyType_GenericAlloc(array_type, 0);
    if (!self) {
        return NULL;
    }
    self->device = device;
    if (lay_out(self, rank, shape, descriptor) < 0) {
        Py_DECREF(self);
        return NULL;
    }
    if (device != LK_CPU) {
        lk_status status;
        LK_WITHOUT_GIL(status = allocate_on_gpu(self, contents));
        if (status != LK_OK) {
            Py_DECREF(self);
            return lk_raise("Array", status);
        }
    } else if (posix_memalign(&self->tensor.data, HOST_ALIGNMENT, self->bytes + (size_t)1) != 0) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    } else if (contents) {
        memcpy(self->tensor.data, contents, self->bytes);
    }
    return (PyObject *)self;
}

static void destroy(PyObject *object) {
    array *self = (array *)object;
    /* An empty array has no memory on a GPU, but may have an event. */
    const bool holds_any = self->tensor.data || self->written;
    int previous;
    if (self->device == LK_CPU) {
        free(self->tensor.data);
    } else if (holds_any && lk_gpu_enter(self->device, &previous) == LK_OK) {
        LK_WITHOUT_GIL(lk_gpu_free(self->tensor.data));
        lk_event_destroy(self->written);
        lk_gpu_leave(previous);
    }
    PyObject_Free(object);
    Py_DECREF(array_type);
}

static PyObject *get_shape(PyObject *object, void *Py_UNUSED(closure)) {
    const array *self = (array *)object;
    return PyArray_IntTupleFromIntp(self->tensor.ndim, (const npy_intp *)self->shape);
}

static int numpy_type(const array *self) {
    return lk_dtypes[lk_dtype_from_dlpack(self->tensor.dtype)].numpy;
}

static PyObject *get_dtype(PyObject *object, void *Py_UNUSED(closure)) {
    return (PyObject *)PyArray_DescrFromType(numpy_type((array *)object));
}

static PyObject *get_device(PyObject *object, void *Py_UNUSED(closure)) {
    return PyUnicode_FromString(lk_name_device(((array *)object)->device).text);
}

static PyObject *represent(PyObject *object) {
    const array *self = (array *)object;
    PyObject *shape = get_shape(object, NULL);
    PyObject *text =
        shape ? PyUnicode_FromFormat("lightkiln.Array(shape=%R, dtype=%s, device='%s')", shape,
                                     lk_dtypes[lk_dtype_from_dlpack(self->tensor.dtype)].name,
                                     lk_name_device(self->device).text)
              : NULL;
    Py_XDECREF(shape);
    return text;
}

/* Waits for the whole device, since a graph or a framework that shares the memory may write it. */
static lk_status download(const array *self, void *to) {
    int previous;
    LK_TRY(lk_gpu_enter(self->device, &previous));
    lk_status status = lk_gpu_synchronize();
    if (status == LK_OK) {
        status = lk_gpu_copy(to, self->tensor.data, self->bytes, NULL);
    }
    lk_gpu_leave(previous);
    return status;
}

static PyObject *to_numpy(PyObject *object, PyObject *Py_UNUSED(unused)) {
    const array *self = (array *)object;
    const bool shared = self->device == LK_CPU;
    PyObject *result = PyArray_New(&PyArray_Type, self->tensor.ndim, (const npy_intp *)self->shape,
                                   numpy_type(self), NULL, shared ? self->tensor.data : NULL, 0,
                                   shared ? NPY_ARRAY_CARRAY : 0, NULL);
    if (!result) {
        return NULL;
    }
    if (shared) {
        if (PyArray_SetBaseObject((PyArrayObject *)result, Py_NewRef(object)) < 0) {
            Py_CLEAR(result);
        }
        return result;
    }
    lk_status status;
    LK_WITHOUT_GIL(status = download(self, PyArray_DATA((PyArrayObject *)result)));
    if (status != LK_OK) {
        Py_DECREF(result);
        return lk_raise("Array.numpy", status);
    }
    return result;
}

/* Answers `method` with that of a NumPy array of the same values. */
static PyObject *through_numpy(PyObject *object, const char *method, PyObject *args,
                               PyObject *keywords) {
    PyObject *values = to_numpy(object, NULL);
    PyObject *bound = values ? PyObject_GetAttrString(values, method) : NULL;
    PyObject *result = bound ? PyObject_Call(bound, args, keywords) : NULL;
    Py_XDECREF(bound);
    Py_XDECREF(values);
    return result;
}

static PyObject *to_array(PyObject *object, PyObject *args, PyObject *keywords) {
    if (((array *)object)->device != LK_CPU && keywords &&
        PyDict_GetItemString(keywords, "copy") == Py_False) {
        return PyErr_Format(PyExc_ValueError, "Array: NumPy needs a copy of GPU memory");
    }
    return through_numpy(object, "__array__", args, keywords);
}

/* A consumer may finish on any thread, even after Python has shut down. */
static void drop_export(void *managed, void *owner) {
    if (Py_IsInitialized()) {
        const PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF((PyObject *)owner);
        PyGILState_Release(state);
    }
    free(managed);
}

static void drop_versioned(DLManagedTensorVersioned *managed) {
    drop_export(managed, managed->manager_ctx);
}

static void drop_legacy(DLManagedTensor *managed) {
    drop_export(managed, managed->manager_ctx);
}

/* A consumer renames the capsule when it takes over the tensor. */
static void drop_unused_capsule(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, "dltensor_versioned")) {
        drop_versioned(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
    } else if (PyCapsule_IsValid(capsule, "dltensor")) {
        drop_legacy(PyCapsule_GetPointer(capsule, "dltensor"));
    }
}

static PyObject *make_capsule(array *self, bool versioned) {
    union {
        DLManagedTensorVersioned versioned;
        DLManagedTensor legacy;
    } *managed = malloc(sizeof *managed);
    if (!managed) {
        return PyErr_NoMemory();
    }
    if (versioned) {
        managed->versioned = (DLManagedTensorVersioned){.version = {1, 3},
                                                        .manager_ctx = self,
                                                        .deleter = drop_versioned,
                                                        .dl_tensor = self->tensor};
    } else {
        managed->legacy = (DLManagedTensor){self->tensor, self, drop_legacy};
    }
    Py_INCREF((PyObject *)self);
    PyObject *capsule =
        PyCapsule_New(managed, versioned ? "dltensor_versioned" : "dltensor", drop_unused_capsule);
    if (!capsule) {
        drop_export(managed, self);
    }
    return capsule;
}

static int order_consumer(array *self, PyObject *stream) {
    void *handle = NULL;
    if (stream != Py_None && PyLong_Check(stream) && PyLong_AsLongLong(stream) == -1 &&
        !PyErr_Occurred()) {
        return 0;
    }
    if (PyErr_Occurred() || (stream != Py_None && lk_parse_stream(stream, &handle) < 0)) {
        PyErr_Format(PyExc_ValueError, "Array.__dlpack__: %R is not a CUDA stream", stream);
        return -1;
    }
    int previous;
    lk_status status = lk_gpu_enter(self->device, &previous);
    if (status == LK_OK) {
        status = lk_array_wait((PyObject *)self, handle);
        lk_gpu_leave(previous);
    }
    if (status != LK_OK) {
        lk_raise("Array.__dlpack__", status);
        return -1;
    }
    return 0;
}

static PyObject *to_dlpack(PyObject *object, PyObject *args, PyObject *keywords) {
    static char *names[] = {"stream", "max_version", "dl_device", "copy", NULL};
    array *self = (array *)object;
    if (self->device == LK_CPU) {
        return through_numpy(object, "__dlpack__", args, keywords);
    }
    PyObject *stream = Py_None, *version = Py_None, *device = Py_None, *copy = Py_None;
    int major = 0, minor = 0, type = kDLCUDA, ordinal = self->device;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|$OOOO", names, &stream, &version, &device,
                                     &copy) ||
        (version != Py_None && !PyArg_Parse(version, "(ii)", &major, &minor)) ||
        (device != Py_None && !PyArg_Parse(device, "(ii)", &type, &ordinal))) {
        return NULL;
    }
    if (type == kDLCPU && copy != Py_False) {
        return through_numpy(object, "__dlpack__", args, keywords);
    }
    if (type != kDLCUDA || ordinal != self->device || copy == Py_True) {
        return PyErr_Format(PyExc_BufferError, "Array: can be shared on %s, or copied to the CPU",
                            lk_name_device(self->device).text);
    }
    return order_consumer(self, stream) < 0 ? NULL : make_capsule(self, major >= 1);
}

static PyObject *dlpack_device(PyObject *object, PyObject *Py_UNUSED(unused)) {
    const DLDevice device = ((array *)object)->tensor.device;
    return Py_BuildValue("ii", device.device_type, device.device_id);
}

static PyObject *empty(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *sizes, *stream;
    PyArray_Descr *descriptor;
    int device;
    if (!PyArg_ParseTuple(args, "OO!iO", &sizes, &PyArrayDescr_Type, &descriptor, &device,
                          &stream)) {
        return NULL;
    }
    /* A stream that does not parse is left for the kernel's call to refuse by name. */
    void *handle = NULL;
    if (device != LK_CPU && stream != Py_None && lk_parse_stream(stream, &handle) == 0 &&
        lk_stream_is_capturing(handle)) {
        return PyErr_Format(PyExc_ValueError, "out must be given while a CUDA graph is captured");
    }
    PyErr_Clear();
    npy_intp shape[LK_MAX_RANK];
    const int rank = PyArray_IntpFromSequence(sizes, shape, LK_MAX_RANK);
    return rank < 0 ? NULL : create(rank, shape, descriptor, device, NULL);
}

static PyObject *upload(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *values;
    int device;
    if (!PyArg_ParseTuple(args, "Oi", &values, &device)) {
        return NULL;
    }
    PyArrayObject *host = (PyArrayObject *)PyArray_FROM_OF(values, NPY_ARRAY_CARRAY_RO);
    PyObject *result = host ? create(PyArray_NDIM(host), PyArray_DIMS(host), PyArray_DESCR(host),
                                     device, PyArray_DATA(host))
                            : NULL;
    Py_XDECREF((PyObject *)host);
    return result;
}

#define WITH_KEYWORDS(function)                                                                    \
    (PyCFunction)(void (*)(void))(function), METH_VARARGS | METH_KEYWORDS

static PyMethodDef methods[] = {
    {"numpy", to_numpy, METH_NOARGS, "The values in NumPy: a view on the CPU, a copy from a GPU."},
    {"__array__", WITH_KEYWORDS(to_array), NULL},
    {"__dlpack__", WITH_KEYWORDS(to_dlpack), NULL},
    {"__dlpack_device__", dlpack_device, METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef properties[] = {
    {"shape", get_shape, NULL, "The size of each axis.", NULL},
    {"dtype", get_dtype, NULL, "The NumPy dtype of the elements.", NULL},
    {"device", get_device, NULL, "'cpu' or 'cuda:N'.", NULL},
    {0},
};

static PyMemberDef members[] = {
    {"nbytes", T_PYSSIZET, offsetof(array, bytes), READONLY, "The size of the memory."},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_doc, "Memory on one device, with no arithmetic. Read it with numpy(), or share it "
                "through any framework's from_dlpack."},
    {Py_tp_dealloc, destroy},
    {Py_tp_repr, represent},
    {Py_tp_methods, methods},
    {Py_tp_getset, properties},
    {Py_tp_members, members},
    {0},
};

static PyMethodDef functions[] = {
    {"empty", empty, METH_VARARGS, NULL},
    {"upload", upload, METH_VARARGS, NULL},
    {0},
};

int lk_add_array(PyObject *module) {
    PyType_Spec spec = {.name = "lightkiln.Array",
                        .basicsize = sizeof(array),
                        .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                        .slots = slots};
    array_type = (PyTypeObject *)PyType_FromSpec(&spec);
    return array_type && PyModule_AddType(module, array_type) == 0
               ? PyModule_AddFunctions(module, functions)
               : -1;
}
