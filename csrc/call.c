#include "call.h"

#include "array.h"
#include "core/gpu.h"

void lk_call_abandon(lk_call *call) {
    for (int i = 0; i < call->count; i++) {
        lk_tensor_release(&call->tensors[i]);
    }
    lk_gpu_leave(call->previous_device);
}

/* Puts the operation and the argument in front of the pending exception. The tensor layer's own
   messages continue that sentence; a framework's are quoted after it. */
static int blame(const lk_call *call, const char *argument) {
    if (!PyErr_ExceptionMatches(PyExc_Exception) || PyErr_ExceptionMatches(PyExc_MemoryError)) {
        return -1;
    }
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    const bool ours = !traceback && (type == PyExc_ValueError || type == PyExc_TypeError);
    PyErr_NormalizeException(&type, &value, &traceback);
    PyErr_Format(ours ? type : PyExc_ValueError, "%s: %s %s%S", call->name, argument,
                 ours ? "" : "cannot be shared through DLPack: ", value);
    Py_XDECREF(type);
    Py_XDECREF(value);
    Py_XDECREF(traceback);
    return -1;
}

static int check_status(const lk_call *call, lk_status status) {
    if (status != LK_OK) {
        lk_raise(call->name, status);
        return -1;
    }
    return 0;
}

static int open_tensors(lk_call *call, PyObject *objects) {
    if (!PyTuple_Check(objects) || PyTuple_Size(objects) != call->count) {
        PyErr_Format(PyExc_TypeError, "%s: takes a tuple of %d tensors", call->name, call->count);
        return -1;
    }
    const char *first = NULL;
    for (int i = 0; i < call->count; i++) {
        const lk_arg *arg = &call->args[i];
        PyObject *object = PyTuple_GetItem(objects, i);
        if (object == Py_None && (arg->flags & LK_OPTIONAL)) {
            continue;
        }
        if (lk_tensor_open(&call->tensors[i], object) < 0) {
            return blame(call, arg->name);
        }
        if (!first) {
            first = arg->name;
            call->target.device = call->tensors[i].device;
        } else if (call->tensors[i].device != call->target.device) {
            PyErr_Format(PyExc_ValueError, "must be on %s, as %s is, got %s",
                         lk_name_device(call->target.device).text, first,
                         lk_name_device(call->tensors[i].device).text);
            return blame(call, arg->name);
        }
    }
    return 0;
}

static int export_tensor(lk_call *call, int index, long long stream) {
    PyObject *number =
        call->target.device == LK_CPU ? Py_NewRef(Py_None) : PyLong_FromLongLong(stream);
    const int result = number ? lk_tensor_export(&call->tensors[index], number) : -1;
    Py_XDECREF(number);
    return result < 0 ? blame(call, call->args[index].name) : 0;
}

static int prepare_on_cpu(lk_call *call, PyObject *stream) {
    if (stream != Py_None) {
        PyErr_Format(PyExc_ValueError, "%s: stream must be None on the CPU, got %R", call->name,
                     stream);
        return -1;
    }
    for (int i = 0; i < call->count; i++) {
        const lk_tensor *tensor = &call->tensors[i];
        if (tensor->object && !tensor->described && export_tensor(call, i, 0) < 0) {
            return -1;
        }
    }
    return 0;
}

/* The explicit stream, else an exchange table's, else another framework's, else the default.
   `known[i]` says whether `streams[i]` holds the stream of tensor i's owner. */
static int choose_stream(lk_call *call, PyObject *stream, void **streams, bool *known) {
    int chosen = -1;
    for (int i = 0; i < call->count; i++) {
        const lk_tensor *tensor = &call->tensors[i];
        const bool asked =
            chosen >= 0 && tensor->table && tensor->table == call->tensors[chosen].table;
        streams[i] = asked ? streams[chosen] : NULL;
        const int found = asked ? 1 : tensor->object ? lk_tensor_stream(tensor, &streams[i]) : 0;
        if (found < 0) {
            return blame(call, call->args[i].name);
        }
        known[i] = found;
        if (found && (chosen < 0 || (tensor->table && !call->tensors[chosen].table))) {
            chosen = i;
        }
    }
    call->target.stream = chosen < 0 ? NULL : streams[chosen];
    return stream != Py_None && lk_parse_stream(stream, &call->target.stream) < 0
               ? blame(call, "stream")
               : 0;
}

/* A graph cannot be ordered against a stream outside its capture; that is left to its launch. */
static void add_owner(lk_call *call, void *owner) {
    bool listed = owner == call->target.stream;
    for (int i = 0; i < call->owner_count; i++) {
        listed |= call->owners[i] == owner;
    }
    if (!listed &&
        (!lk_stream_is_capturing(call->target.stream) || lk_stream_is_capturing(owner))) {
        call->owners[call->owner_count++] = owner;
    }
}

static int prepare_on_gpu(lk_call *call, PyObject *stream) {
    void *streams[LK_MAX_ARGS] = {0};
    bool known[LK_MAX_ARGS] = {0};
    if (check_status(call, lk_gpu_enter(call->target.device, &call->previous_device)) < 0 ||
        choose_stream(call, stream, streams, known) < 0) {
        return -1;
    }
    for (int i = 0; i < call->count; i++) {
        const lk_tensor *tensor = &call->tensors[i];
        if (known[i]) {
            add_owner(call, streams[i]);
        } else if (tensor->object && tensor->framework != LK_ARRAY) {
            call->synchronize = true;
            if (lk_stream_is_capturing(call->target.stream)) {
                PyErr_SetString(PyExc_ValueError, "cannot be captured in a CUDA graph, as its "
                                                  "framework does not reveal its stream");
                return blame(call, call->args[i].name);
            }
        }
        /* To __dlpack__, 1 is the default stream and -1 leaves the ordering to us. */
        const long long ours = call->target.stream ? (intptr_t)call->target.stream : 1;
        if (tensor->object && !tensor->described &&
            export_tensor(call, i, known[i] ? -1 : ours) < 0) {
            return -1;
        }
    }
    return 0;
}

static bool is_output(const lk_call *call, int index) {
    return call->tensors[index].object && (call->args[index].flags & LK_OUTPUT);
}

static int check_tensors(lk_call *call) {
    for (int i = 0; i < call->count; i++) {
        if (call->tensors[i].object &&
            lk_check_argument(&call->args[i], &call->tensors[i], &call->sizes) < 0) {
            return blame(call, call->args[i].name);
        }
    }
    for (int i = 0; i < call->count; i++) {
        for (int other = 0; is_output(call, i) && other < call->count; other++) {
            const bool in_place = other == 0 && (call->args[i].flags & LK_IN_PLACE) &&
                                  call->tensors[i].data == call->tensors[0].data;
            if (other != i && !in_place && call->tensors[other].object &&
                lk_check_apart(&call->tensors[i], &call->tensors[other], call->args[other].name) <
                    0) {
                return blame(call, call->args[i].name);
            }
        }
    }
    return 0;
}

static lk_status wait_for_owners(const lk_call *call) {
    for (int i = 0; i < call->owner_count; i++) {
        LK_TRY(lk_stream_follow(call->target.stream, call->owners[i]));
    }
    for (int i = 0; i < call->count; i++) {
        if (call->tensors[i].framework == LK_ARRAY) {
            LK_TRY(lk_array_wait(call->tensors[i].object, call->target.stream));
        }
    }
    return LK_OK;
}

static lk_status hand_back(const lk_call *call) {
    for (int i = 0; i < call->owner_count; i++) {
        LK_TRY(lk_stream_follow(call->owners[i], call->target.stream));
    }
    for (int i = 0; i < call->count; i++) {
        if (call->tensors[i].framework == LK_ARRAY && is_output(call, i)) {
            LK_TRY(lk_array_mark_written(call->tensors[i].object, call->target.stream));
        }
    }
    lk_status status = LK_OK;
    if (call->synchronize) {
        LK_WITHOUT_GIL(status = lk_stream_synchronize(call->target.stream));
    }
    return status;
}

static int mark_written(const lk_call *call) {
    for (int i = 0; i < call->count; i++) {
        if (call->tensors[i].framework == LK_TORCH && is_output(call, i) &&
            lk_mark_written(call->tensors[i].object) < 0) {
            return -1;
        }
    }
    return 0;
}

int lk_call_begin(lk_call *call, PyObject *tensors, PyObject *stream) {
    call->previous_device = call->target.device = LK_CPU;
    if (open_tensors(call, tensors) < 0 ||
        (call->target.device == LK_CPU ? prepare_on_cpu : prepare_on_gpu)(call, stream) < 0 ||
        check_tensors(call) < 0 || check_status(call, wait_for_owners(call)) < 0) {
        lk_call_abandon(call);
        return -1;
    }
    return 0;
}

PyObject *lk_call_end(lk_call *call, lk_status status) {
    /* Also after a failure, as earlier launches of the call may be running. */
    const lk_status ordered = call->target.device == LK_CPU ? LK_OK : hand_back(call);
    const int result =
        check_status(call, status == LK_OK ? ordered : status) < 0 ? -1 : mark_written(call);
    lk_call_abandon(call);
    return result < 0 ? NULL : Py_NewRef(Py_None);
}

PyObject *lk_call_refuse(lk_call *call, const char *format, ...) {
    va_list values;
    va_start(values, format);
    PyObject *reason = PyUnicode_FromFormatV(format, values);
    va_end(values);
    if (reason) {
        PyErr_Format(PyExc_ValueError, "%s: %U", call->name, reason);
        Py_DECREF(reason);
    }
    lk_call_abandon(call);
    return NULL;
}
