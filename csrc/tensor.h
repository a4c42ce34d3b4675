/* Borrowing one tensor from its framework, without a copy. docs/tensors.md states the rules. */
#ifndef LK_TENSOR_H
#define LK_TENSOR_H

#include "dtype.h"

enum { LK_MAX_RANK = 8 };

typedef enum { LK_NUMPY, LK_ARRAY, LK_TORCH, LK_CUPY, LK_JAX, LK_OTHER } lk_framework;

typedef struct {
    PyObject *object; /* borrowed; NULL for an optional argument that is absent */
    lk_framework framework;
    const DLPackExchangeAPI *table; /* or NULL */
    int device;                     /* LK_CPU or a GPU's ordinal */

    bool described; /* the fields below are set */
    void *data;
    DLDataType type;
    lk_dtype dtype; /* LK_DTYPE_COUNT if unsupported */
    int rank;
    int absent_axes; /* how many of them its argument table added in front */
    int64_t shape[LK_MAX_RANK], strides[LK_MAX_RANK]; /* strides count elements */
    bool writable;

    DLManagedTensorVersioned *versioned; /* at most one of these keeps the memory alive */
    DLManagedTensor *legacy;
} lk_tensor;

/* Functions that return int give -1 with an exception set. Their messages continue a sentence
   that begins with the argument's name. */

LK_INLINE int lk_refuse(const char *reason) {
    PyErr_SetString(PyExc_ValueError, reason);
    return -1;
}

int lk_prepare_tensors(void);

/* Finds the framework and the device, and describes the tensor if that needs no stream.
   Whatever happens, call lk_tensor_release afterwards. */
int lk_tensor_open(lk_tensor *tensor, PyObject *object);

/* Describes the rest, through __dlpack__(stream=stream). */
int lk_tensor_export(lk_tensor *tensor, PyObject *stream);

/* The framework's current stream on the tensor's GPU. Returns 1, or 0 if it does not tell. */
int lk_tensor_stream(const lk_tensor *tensor, void **stream);

/* Tells PyTorch's autograd of a write to a tensor, which it did not see. */
int lk_mark_written(PyObject *torch_tensor);

/* Keeps a pending exception. */
void lk_tensor_release(lk_tensor *tensor);

/* Reads an integer or an object with __cuda_stream__. The legacy default stream becomes NULL. */
int lk_parse_stream(PyObject *object, void **stream);

#endif
