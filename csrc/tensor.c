#include "tensor.h"

#include "array.h"

/* type -> (framework, exchange table's capsule or None) */
static PyObject *producers;
static PyObject *is_neg_name, *requires_grad_name;

int lk_prepare_tensors(void) {
    producers = PyDict_New();
    is_neg_name = PyUnicode_InternFromString("is_neg");
    requires_grad_name = PyUnicode_InternFromString("requires_grad");
    return producers && is_neg_name && requires_grad_name ? 0 : -1;
}

/* A framework that is not loaded has made no tensors, so this never imports one. */
static bool is_instance_of(PyObject *object, const char *module_name, const char *class_name) {
    PyObject *module = PyDict_GetItemString(PyImport_GetModuleDict(), module_name);
    PyObject *class = module ? PyObject_GetAttrString(module, class_name) : NULL;
    const bool found = class && PyObject_IsInstance(object, class) == 1;
    Py_XDECREF(class);
    PyErr_Clear();
    return found;
}

static const char TABLE_NAME[] = "dlpack_exchange_api";

/* Returns a borrowed entry of `producers`. */
static PyObject *producer_of(PyObject *object) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    PyObject *entry = PyDict_GetItemWithError(producers, type);
    if (entry || PyErr_Occurred()) {
        return entry;
    }
    const lk_framework framework = is_instance_of(object, "torch", "Tensor")   ? LK_TORCH
                                   : is_instance_of(object, "cupy", "ndarray") ? LK_CUPY
                                   : is_instance_of(object, "jax", "Array")    ? LK_JAX
                                                                               : LK_OTHER;
    PyObject *capsule = PyObject_GetAttrString(type, "__dlpack_c_exchange_api__");
    const DLPackExchangeAPI *table = capsule ? PyCapsule_GetPointer(capsule, TABLE_NAME) : NULL;
    PyErr_Clear();
    const bool usable = table && table->header.version.major == DLPACK_MAJOR_VERSION;
    entry = Py_BuildValue("iO", framework, usable ? capsule : Py_None);
    Py_XDECREF(capsule);
    const bool stored = entry && PyDict_SetItem(producers, type, entry) == 0;
    Py_XDECREF(entry);
    return stored ? entry : NULL;
}

static int set_device(lk_tensor *tensor, int type, int ordinal) {
    if (type == kDLCPU || type == kDLCUDAHost) {
        tensor->device = LK_CPU;
    } else if ((type == kDLCUDA || type == kDLCUDAManaged) && ordinal >= 0) {
        tensor->device = ordinal;
    } else {
        PyErr_Format(PyExc_ValueError,
                     "must be on the CPU or a CUDA GPU, got DLPack device type %d", type);
        return -1;
    }
    return 0;
}

/* Copies shape and strides at once, as PyTorch's point into the live tensor. */
static int describe(lk_tensor *tensor, const DLTensor *source, bool writable) {
    if (source->ndim < 0 || source->ndim > LK_MAX_RANK) {
        return lk_refuse("has more than 8 dimensions");
    }
    tensor->data = source->data ? (char *)source->data + source->byte_offset : NULL;
    tensor->type = source->dtype;
    tensor->dtype = lk_dtype_from_dlpack(source->dtype);
    tensor->rank = source->ndim;
    tensor->writable = writable && tensor->framework != LK_JAX;
    int64_t row_major = 1;
    for (int axis = source->ndim - 1; axis >= 0; axis--) {
        tensor->shape[axis] = source->shape[axis];
        tensor->strides[axis] = source->strides ? source->strides[axis] : row_major;
        if (tensor->framework == LK_CUPY) {
            /* It divides a negative stride in bytes as if it were unsigned. */
            const int64_t bytes = lk_max(source->dtype.bits / 8, 1);
            tensor->strides[axis] = (int64_t)((uint64_t)tensor->strides[axis] * bytes) / bytes;
        }
        if (source->shape[axis] < 0 ||
            __builtin_mul_overflow(row_major, source->shape[axis], &row_major)) {
            return lk_refuse("has an impossible shape");
        }
    }
    tensor->described = true;
    return set_device(tensor, source->device.device_type, source->device.device_id);
}

static int describe_versioned(lk_tensor *tensor) {
    if (tensor->versioned->version.major != DLPACK_MAJOR_VERSION) {
        return lk_refuse("comes in an unknown major version of DLPack");
    }
    const uint64_t unwritable = DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED;
    return describe(tensor, &tensor->versioned->dl_tensor,
                    (tensor->versioned->flags & unwritable) == 0);
}

static int open_numpy(lk_tensor *tensor, PyArrayObject *array) {
    if (!PyArray_CheckExact(tensor->object) &&
        is_instance_of(tensor->object, "numpy.ma", "MaskedArray")) {
        return lk_refuse("is a masked array, whose mask would be ignored; fill it first");
    }
    if (PyArray_ISBYTESWAPPED(array)) {
        return lk_refuse("must be in the machine's byte order");
    }
    int64_t shape[LK_MAX_RANK], strides[LK_MAX_RANK];
    const npy_intp bytes = PyArray_ITEMSIZE(array) > 0 ? PyArray_ITEMSIZE(array) : 1;
    for (int axis = 0; axis < lk_min(PyArray_NDIM(array), LK_MAX_RANK); axis++) {
        shape[axis] = PyArray_DIM(array, axis);
        strides[axis] = PyArray_STRIDE(array, axis) / bytes;
        if (shape[axis] > 1 && PyArray_STRIDE(array, axis) % bytes != 0) {
            return lk_refuse("has strides that are not whole elements");
        }
    }
    const DLTensor source = {.data = PyArray_DATA(array),
                             .device = {kDLCPU, 0},
                             .ndim = PyArray_NDIM(array),
                             .dtype = lk_dlpack_type_of(PyArray_DESCR(array)),
                             .shape = shape,
                             .strides = strides};
    return describe(tensor, &source, PyArray_ISWRITEABLE(array));
}

/* Consumes `answer`, which may be NULL. Returns -1 on failure. */
static int truth_of(PyObject *answer) {
    const int yes = answer ? PyObject_IsTrue(answer) : -1;
    Py_XDECREF(answer);
    return yes;
}

/* Looks `name` up on first use, into `*function`. */
static PyObject *torch_function(PyObject **function, const char *module_name, const char *name) {
    if (!*function) {
        PyObject *module = PyImport_ImportModule(module_name);
        *function = module ? PyObject_GetAttrString(module, name) : NULL;
        Py_XDECREF(module);
    }
    return *function;
}

/* DLPack has no words for either state, and would drop it silently. */
static int check_torch_state(PyObject *object) {
    static PyObject *is_grad_enabled;
    int recorded = truth_of(PyObject_GetAttr(object, requires_grad_name));
    if (recorded > 0) {
        recorded = torch_function(&is_grad_enabled, "torch", "is_grad_enabled")
                       ? truth_of(PyObject_CallNoArgs(is_grad_enabled))
                       : -1;
    }
    if (recorded != 0) {
        return recorded < 0 ? -1 : lk_refuse("requires grad; detach it, or use lightkiln.torch");
    }
    const int negated = truth_of(PyObject_CallMethodObjArgs(object, is_neg_name, NULL));
    return negated > 0 ? lk_refuse("is lazily negated; call resolve_neg() first") : negated;
}

static int find_device(lk_tensor *tensor) {
    if (!PyObject_HasAttrString(tensor->object, "__dlpack_device__")) {
        PyErr_Format(PyExc_TypeError, "must be an array that supports DLPack, got %R",
                     (PyObject *)Py_TYPE(tensor->object));
        return -1;
    }
    PyObject *device = PyObject_CallMethod(tensor->object, "__dlpack_device__", NULL);
    int type = 0, ordinal = 0;
    const bool parsed = device && PyArg_Parse(device, "(ii)", &type, &ordinal);
    Py_XDECREF(device);
    return parsed ? set_device(tensor, type, ordinal) : -1;
}

int lk_tensor_open(lk_tensor *tensor, PyObject *object) {
    *tensor = (lk_tensor){.object = object, .framework = LK_NUMPY};
    if (PyArray_Check(object)) {
        return open_numpy(tensor, (PyArrayObject *)object);
    }
    if (lk_is_array(object)) {
        tensor->framework = LK_ARRAY;
        return describe(tensor, lk_array_description(object), true);
    }
    PyObject *producer = producer_of(object);
    if (!producer) {
        return -1;
    }
    tensor->framework = (lk_framework)PyLong_AsLong(PyTuple_GetItem(producer, 0));
    const bool torch = tensor->framework == LK_TORCH;
    PyObject *capsule = PyTuple_GetItem(producer, 1);
    if (capsule == Py_None) {
        return torch && check_torch_state(object) < 0 ? -1 : find_device(tensor);
    }
    tensor->table = PyCapsule_GetPointer(capsule, TABLE_NAME);
    if (tensor->table->managed_tensor_from_py_object_no_sync(object, &tensor->versioned) != 0) {
        tensor->versioned = NULL;
        return -1;
    }
    if (describe_versioned(tensor) < 0) {
        return -1;
    }
    /* Asking is much of a small call's time, and no public operation puts integers in either
       state. */
    return torch && tensor->type.code > kDLUInt ? check_torch_state(object) : 0;
}

/* Consumes `keywords`, which may be NULL. */
static PyObject *call_dlpack(PyObject *object, PyObject *keywords) {
    PyObject *method = keywords ? PyObject_GetAttrString(object, "__dlpack__") : NULL;
    PyObject *nothing = method ? PyTuple_New(0) : NULL;
    PyObject *capsule = nothing ? PyObject_Call(method, nothing, keywords) : NULL;
    Py_XDECREF(nothing);
    Py_XDECREF(method);
    Py_XDECREF(keywords);
    return capsule;
}

int lk_tensor_export(lk_tensor *tensor, PyObject *stream) {
    /* PyTorch's __dlpack__ refuses a tensor that requires grad even where none is recorded. */
    PyObject *object = tensor->framework == LK_TORCH
                           ? PyObject_CallMethod(tensor->object, "detach", NULL)
                           : Py_NewRef(tensor->object);
    if (!object) {
        return -1;
    }
    PyObject *capsule = call_dlpack(object, Py_BuildValue("{sO s(ii) sO}", "stream", stream,
                                                          "max_version", 1, 3, "copy", Py_False));
    if (!capsule && PyErr_ExceptionMatches(PyExc_TypeError)) {
        PyErr_Clear();
        capsule = call_dlpack(object, Py_BuildValue("{sO}", "stream", stream));
    }
    Py_DECREF(object);
    if (!capsule) {
        return -1;
    }
    const int announced = tensor->device;
    int result = -1;
    if (PyCapsule_IsValid(capsule, "dltensor_versioned")) {
        tensor->versioned = PyCapsule_GetPointer(capsule, "dltensor_versioned");
        PyCapsule_SetName(capsule, "used_dltensor_versioned");
        result = describe_versioned(tensor);
    } else if (PyCapsule_IsValid(capsule, "dltensor")) {
        tensor->legacy = PyCapsule_GetPointer(capsule, "dltensor");
        PyCapsule_SetName(capsule, "used_dltensor");
        result = describe(tensor, &tensor->legacy->dl_tensor, false); /* it has no flags to ask */
    } else {
        lk_refuse("did not give a DLPack capsule");
    }
    Py_DECREF(capsule);
    return result == 0 && tensor->device != announced
               ? lk_refuse("is not on the device that __dlpack_device__ names")
               : result;
}

/* Calls module.function(argument), and consumes `argument`. */
static PyObject *call_framework(const char *module_name, const char *function, PyObject *argument) {
    PyObject *module = argument ? PyImport_ImportModule(module_name) : NULL;
    PyObject *result = module ? PyObject_CallMethod(module, function, "(O)", argument) : NULL;
    Py_XDECREF(module);
    Py_XDECREF(argument);
    return result;
}

int lk_tensor_stream(const lk_tensor *tensor, void **stream) {
    if (tensor->table && tensor->table->current_work_stream) {
        return tensor->table->current_work_stream(kDLCUDA, tensor->device, stream) == 0 ? 1 : -1;
    }
    const bool cupy = tensor->framework == LK_CUPY;
    if (!cupy && tensor->framework != LK_TORCH) {
        return 0;
    }
    PyObject *current = call_framework(cupy ? "cupy.cuda" : "torch.cuda",
                                       cupy ? "get_current_stream" : "current_stream",
                                       PyLong_FromLong(tensor->device));
    PyObject *handle =
        current ? PyObject_GetAttrString(current, cupy ? "ptr" : "cuda_stream") : NULL;
    const int result = handle && lk_parse_stream(handle, stream) == 0 ? 1 : -1;
    Py_XDECREF(handle);
    Py_XDECREF(current);
    return result;
}

int lk_mark_written(PyObject *torch_tensor) {
    static PyObject *increment_version;
    PyObject *none = torch_function(&increment_version, "torch.autograd.graph", "increment_version")
                         ? PyObject_CallFunctionObjArgs(increment_version, torch_tensor, NULL)
                         : NULL;
    Py_XDECREF(none);
    return none ? 0 : -1;
}

void lk_tensor_release(lk_tensor *tensor) {
    if (!tensor->versioned && !tensor->legacy) {
        return;
    }
    PyObject *type, *value, *traceback; /* a deleter may run Python code */
    PyErr_Fetch(&type, &value, &traceback);
    if (tensor->versioned && tensor->versioned->deleter) {
        tensor->versioned->deleter(tensor->versioned);
    }
    if (tensor->legacy && tensor->legacy->deleter) {
        tensor->legacy->deleter(tensor->legacy);
    }
    tensor->versioned = NULL;
    tensor->legacy = NULL;
    PyErr_Restore(type, value, traceback);
}

int lk_parse_stream(PyObject *object, void **stream) {
    long long handle = -1;
    if (PyLong_Check(object)) {
        handle = PyLong_AsLongLong(object);
    } else {
        PyObject *pair = PyObject_CallMethod(object, "__cuda_stream__", NULL);
        int version = 0;
        if (pair && !PyArg_Parse(pair, "(iL)", &version, &handle)) {
            handle = -1;
        }
        Py_XDECREF(pair);
    }
    /* 0 to 2 name default streams. Any other handle is an address, and none lies in page 0. */
    if (handle < 0 || (handle > 2 && handle < 4096)) {
        PyErr_Clear();
        PyErr_Format(PyExc_ValueError,
                     "must be a CUDA stream's handle or have __cuda_stream__, got %R", object);
        return -1;
    }
    *stream = handle == 1 ? NULL : (void *)(uintptr_t)handle; // NOLINT(performance-no-int-to-ptr)
    return 0;
}
