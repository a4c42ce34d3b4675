#include "dtype.h"

const lk_dtype_info lk_dtypes[LK_DTYPE_COUNT] = {
    [LK_BOOL] = {"bool", kDLBool, 8, NPY_BOOL},
    [LK_UINT8] = {"uint8", kDLUInt, 8, NPY_UINT8},
    [LK_INT8] = {"int8", kDLInt, 8, NPY_INT8},
    [LK_UINT16] = {"uint16", kDLUInt, 16, NPY_UINT16},
    [LK_INT32] = {"int32", kDLInt, 32, NPY_INT32},
    [LK_INT64] = {"int64", kDLInt, 64, NPY_INT64},
    [LK_FLOAT16] = {"float16", kDLFloat, 16, NPY_FLOAT16},
    [LK_FLOAT32] = {"float32", kDLFloat, 32, NPY_FLOAT32},
    [LK_FLOAT64] = {"float64", kDLFloat, 64, NPY_FLOAT64},
    [LK_BFLOAT16] = {"bfloat16", kDLBfloat, 16, NPY_NOTYPE},
    [LK_E4M3] = {"float8_e4m3fn", kDLFloat8_e4m3fn, 8, NPY_NOTYPE},
};

lk_dtype lk_dtype_from_dlpack(DLDataType type) {
    int found = 0;
    while (found < LK_DTYPE_COUNT && (type.lanes != 1 || lk_dtypes[found].code != type.code ||
                                      lk_dtypes[found].bits != type.bits)) {
        found++;
    }
    return (lk_dtype)found;
}

DLDataType lk_dlpack_type_of(PyArray_Descr *descriptor) {
    const int number = descriptor->type_num;
    const npy_intp bytes = PyDataType_ELSIZE(descriptor);
    const uint8_t code = bytes > 16                     ? kDLOpaqueHandle
                         : PyTypeNum_ISBOOL(number)     ? kDLBool
                         : PyTypeNum_ISUNSIGNED(number) ? kDLUInt
                         : PyTypeNum_ISSIGNED(number)   ? kDLInt
                         : PyTypeNum_ISFLOAT(number)    ? kDLFloat
                         : PyTypeNum_ISCOMPLEX(number)  ? kDLComplex
                                                        : kDLOpaqueHandle;
    return (DLDataType){code, (uint8_t)(8 * bytes), 1};
}

void lk_name_dlpack_type(char *name, size_t size, DLDataType type) {
    static const char *const families[] = {
        [kDLInt] = "int", [kDLUInt] = "uint", [kDLFloat] = "float", [kDLComplex] = "complex"};
    const lk_dtype known = lk_dtype_from_dlpack(type);
    if (known != LK_DTYPE_COUNT) {
        PyOS_snprintf(name, size, "%s", lk_dtypes[known].name);
    } else if (type.lanes == 1 && type.code <= kDLComplex && families[type.code]) {
        PyOS_snprintf(name, size, "%s%d", families[type.code], type.bits);
    } else {
        PyOS_snprintf(name, size, "an unsupported dtype");
    }
}
