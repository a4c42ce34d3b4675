/* Element types, as lightkiln, DLPack and NumPy each spell them. */
#ifndef LK_DTYPE_H
#define LK_DTYPE_H

#include "extension.h"

#include "core/image.h"

typedef struct {
    const char *name;
    uint8_t code, bits; /* DLPack's */
    int numpy;          /* a type number, or NPY_NOTYPE */
} lk_dtype_info;

extern const lk_dtype_info lk_dtypes[LK_DTYPE_COUNT];

/* LK_DTYPE_COUNT for a type that lightkiln does not use. */
lk_dtype lk_dtype_from_dlpack(DLDataType type);

DLDataType lk_dlpack_type_of(PyArray_Descr *descriptor);

/* Writes a name such as "float32" or "complex64". */
void lk_name_dlpack_type(char *name, size_t size, DLDataType type);

#endif
