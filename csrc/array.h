/* lightkiln.Array: contiguous memory on one device, for results that belong to no framework. */
#ifndef LK_ARRAY_H
#define LK_ARRAY_H

#include "extension.h"

typedef struct {
    char text[24];
} lk_device_name;

/* "cpu" or "cuda:N" */
lk_device_name lk_name_device(int device);

bool lk_is_array(PyObject *object);
const DLTensor *lk_array_description(PyObject *array);

/* Orders `stream` after the last kernel that wrote the array. */
lk_status lk_array_wait(PyObject *array, void *stream);

/* Notes that the work now in `stream` writes the array. Its device is current. */
lk_status lk_array_mark_written(PyObject *array, void *stream);

#endif
