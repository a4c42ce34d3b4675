/* What the machine offers: instruction sets, threads and GPUs, a GPU stopwatch, and zeroing. */
#include "call.h"

#include "core/dispatch.h"
#include "core/gpu.h"
#include "core/pool.h"

static PyObject *cpu_state(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    return Py_BuildValue("iii", lk_cpu_level(), lk_best_cpu_level(), lk_thread_count());
}

static PyObject *configure_cpu(PyObject *Py_UNUSED(module), PyObject *args) {
    int level, threads;
    if (!PyArg_ParseTuple(args, "ii", &level, &threads)) {
        return NULL;
    }
    if (level < 0 || level > (int)lk_best_cpu_level()) {
        return PyErr_Format(PyExc_ValueError, "this CPU cannot run level %d", level);
    }
    lk_set_cpu_level((lk_level)level);
    lk_set_thread_count(threads);
    Py_RETURN_NONE;
}

static PyObject *cuda_state(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    int count = 0;
    lk_status status;
    LK_WITHOUT_GIL(status = lk_gpu_count(&count));
    return Py_BuildValue("iiiis", lk_gpu_runtime_version(), lk_gpu_driver_version(),
                         status == LK_OK ? count : 0, status, lk_status_text(status));
}

static PyObject *current_gpu(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    int device = 0;
    const lk_status status = lk_gpu_current(&device);
    return status == LK_OK ? PyLong_FromLong(device) : lk_raise("current_gpu", status);
}

static lk_status probe(int device) {
    int previous;
    LK_TRY(lk_gpu_enter(device, &previous));
    const lk_status status = lk_gpu_probe();
    lk_gpu_leave(previous);
    return status;
}

static PyObject *describe_gpu(PyObject *Py_UNUSED(module), PyObject *args) {
    int device;
    if (!PyArg_ParseTuple(args, "i", &device)) {
        return NULL;
    }
    lk_gpu_properties gpu;
    lk_status status = lk_gpu_describe(device, &gpu);
    if (status != LK_OK) {
        return lk_raise("describe_gpu", status);
    }
    LK_WITHOUT_GIL(status = probe(device));
    return Py_BuildValue("s(ii)nis", gpu.name, gpu.major, gpu.minor, (Py_ssize_t)gpu.memory_bytes,
                         status, lk_status_text(status));
}

static PyObject *gpu_memory_in_use(PyObject *Py_UNUSED(module), PyObject *args) {
    int device, previous;
    size_t bytes = 0;
    if (!PyArg_ParseTuple(args, "i", &device)) {
        return NULL;
    }
    lk_status status = lk_gpu_enter(device, &previous);
    if (status == LK_OK) {
        status = lk_gpu_memory_in_use(&bytes);
        lk_gpu_leave(previous);
    }
    return status == LK_OK ? PyLong_FromSize_t(bytes) : lk_raise("gpu_memory_in_use", status);
}

enum { MAX_TIMED_CALLS = 256 };

/* Nothing waits between calls, so the host runs ahead and its own time stays out of the figures.
   A failed call leaves its exception set. */
static lk_status time_calls(PyObject *call, int count, float *milliseconds) {
    void *events[MAX_TIMED_CALLS + 1] = {0};
    lk_status status = lk_event_record(&events[0], NULL, true);
    for (int i = 0; i < count && status == LK_OK && !PyErr_Occurred(); i++) {
        Py_XDECREF(PyObject_CallNoArgs(call));
        status = lk_event_record(&events[i + 1], NULL, true);
    }
    for (int i = 0; i < count && status == LK_OK && !PyErr_Occurred(); i++) {
        LK_WITHOUT_GIL(status = lk_event_milliseconds(events[i], events[i + 1], &milliseconds[i]));
    }
    for (int i = 0; i <= count; i++) {
        lk_event_destroy(events[i]);
    }
    return status;
}

static PyObject *time_on_gpu(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *call;
    int count, device, previous;
    if (!PyArg_ParseTuple(args, "Oii", &call, &count, &device)) {
        return NULL;
    }
    if (count < 1 || count > MAX_TIMED_CALLS) {
        return PyErr_Format(PyExc_ValueError, "can time 1 to %d calls", MAX_TIMED_CALLS);
    }
    PyObject *times = PyArray_ZEROS(1, &(npy_intp){count}, NPY_FLOAT32, 0);
    lk_status status = times ? lk_gpu_enter(device, &previous) : LK_OK;
    if (times && status == LK_OK) {
        status = time_calls(call, count, PyArray_DATA((PyArrayObject *)times));
        lk_gpu_leave(previous);
    }
    if (status != LK_OK || PyErr_Occurred()) {
        Py_XDECREF(times);
        return PyErr_Occurred() ? NULL : lk_raise("time_on_gpu", status);
    }
    return times;
}

static PyObject *zero(PyObject *Py_UNUSED(module), PyObject *args) {
    static const lk_arg table[] = {{"tensor",
                                    LK_TYPE(LK_DTYPE_COUNT) - 1,
                                    {LK_NAMED("A"), LK_NAMED("B"), LK_NAMED("C")},
                                    LK_OUTPUT | LK_BROADCAST}};
    PyObject *tensors, *stream;
    lk_call call = {.name = "zero", .args = table, .count = 1};
    if (!PyArg_ParseTuple(args, "OO", &tensors, &stream) ||
        lk_call_begin(&call, tensors, stream) < 0) {
        return NULL;
    }
    const lk_tensor *t = call.tensors;
    const size_t bytes = lk_element_count(t) * (t->type.bits / 8);
    return lk_call_end(&call, lk_zero(t->data, bytes, call.target));
}

static PyMethodDef functions[] = {
    {"zero", zero, METH_VARARGS, NULL},
    {"cpu_state", cpu_state, METH_NOARGS, NULL},
    {"configure_cpu", configure_cpu, METH_VARARGS, NULL},
    {"cuda_state", cuda_state, METH_NOARGS, NULL},
    {"current_gpu", current_gpu, METH_NOARGS, NULL},
    {"describe_gpu", describe_gpu, METH_VARARGS, NULL},
    {"gpu_memory_in_use", gpu_memory_in_use, METH_VARARGS, NULL},
    {"time_on_gpu", time_on_gpu, METH_VARARGS, NULL},
    {0},
};

int lk_add_system(PyObject *module) {
    return PyModule_AddStringConstant(module, "CUDA_ARCHS", LK_CUDA_ARCHS) < 0 ||
                   PyModule_AddIntConstant(module, "MAX_THREADS", LK_MAX_THREADS) < 0
               ? -1
               : PyModule_AddFunctions(module, functions);
}
