/* Bindings of the entropy coder of .lkv files: see _native.pyi. */
#include "voxels/codec.h"
#include "voxels_grid.h"

enum { CODES, OFFSETS, PACKED, USED, WORKSPACE, COUNT };

#define CODEC_TABLE(codes_flags, packed_flags)                                                     \
    [CODES] = {"codes", INT32, {LK_NAMED("cells"), LK_NAMED("columns")}, codes_flags},             \
    [OFFSETS] = {"offsets", LK_TYPE(LK_INT64), {LK_NAMED("cells")}},                               \
    [PACKED] = {"packed", BYTES, {LK_NAMED("room")}, packed_flags},                                \
    [USED] = {"used", LK_TYPE(LK_INT64), {LK_FIXED(1)}, LK_OUTPUT},                                \
    [WORKSPACE] = {"workspace", BYTES, {LK_NAMED("bytes")}, LK_OUTPUT}

static PyObject *code_cells(PyObject *Py_UNUSED(module), PyObject *args) {
    static const lk_arg tables[2][COUNT] = {{CODEC_TABLE(0, LK_OUTPUT)},
                                            {CODEC_TABLE(LK_OUTPUT, 0)}};
    PyObject *tensors;
    long long strides[3];
    int decoding;
    if (!PyArg_ParseTuple(args, "O(LLL)p", &tensors, &strides[0], &strides[1], &strides[2],
                          &decoding)) {
        return NULL;
    }
    lk_codec_args job = {.strides = {strides[0], strides[1], strides[2]}};
    lk_call call = {.name = decoding ? "load" : "save", .args = tables[decoding], .count = COUNT};
    if (lk_call_begin(&call, tensors, Py_None) < 0 || lk_read_count(&call, CODES, &job.cells) < 0) {
        return NULL;
    }
    const lk_tensor *t = call.tensors;
    if (call.target.device != LK_CPU || t[CODES].shape[1] > 1 + LK_MAX_WIDTH) {
        return lk_call_refuse(&call, "codes must be on the CPU, with at most 28 columns");
    }
    job.columns = (int)t[CODES].shape[1];
    if (!lk_is_workspace(&t[WORKSPACE], lk_codec_bytes(job.columns))) {
        return lk_call_refuse(&call, "the workspace does not fit the codes");
    }
    job.codes = t[CODES].data;
    job.offsets = t[OFFSETS].data;
    job.bytes = t[PACKED].data;
    job.room = t[PACKED].shape[0];
    job.workspace = t[WORKSPACE].data;
    int64_t *used = t[USED].data;
    LK_WITHOUT_GIL(*used = decoding ? lk_decode_cells(&job) : lk_encode_cells(&job));
    return lk_call_end(&call, LK_OK);
}

static PyMethodDef functions[] = {
    {"voxels_code_cells", code_cells, METH_VARARGS, NULL},
    {0},
};

int lk_add_voxel_codec(PyObject *module) {
    return PyModule_AddIntConstant(module, "CODEC_COLUMN_BYTES", (long)lk_codec_bytes(1)) < 0
               ? -1
               : PyModule_AddFunctions(module, functions);
}
