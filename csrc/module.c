#define LK_IMPORTS_NUMPY
#include "extension.h"

#include "core/gpu.h"
#include "tensor.h"

enum { INITIALIZATION_ERROR = 3 }; /* cudaError_t */

PyObject *lk_raise(const char *operation, lk_status status) {
    if (status == LK_OUT_OF_MEMORY) {
        return PyErr_Format(PyExc_MemoryError, "%s: out of GPU memory", operation);
    }
    const char *advice = status == INITIALIZATION_ERROR
                             ? "CUDA does not survive a fork: use spawn, or the CPU"
                             : "see `lightkiln info`";
    return PyErr_Format(PyExc_RuntimeError, "%s: %s (%s)", operation, lk_status_text(status),
                        advice);
}

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "lightkiln._native",
    .m_doc = "Thin bindings of lightkiln's kernels.",
    .m_size = -1,
};

PyMODINIT_FUNC PyInit__native(void) { // NOLINT(misc-use-internal-linkage): Python calls it
    if (PyArray_ImportNumPyAPI() < 0 || lk_prepare_tensors() < 0) {
        return NULL;
    }
    static int (*const parts[])(PyObject *) = {lk_add_array,           lk_add_system,
                                               lk_add_textures,        lk_add_texture_training,
                                               lk_add_spheres,         lk_add_pulsar,
                                               lk_add_voxel_volumes,   lk_add_voxel_sampling,
                                               lk_add_voxel_rays,      lk_add_voxel_backgrounds,
                                               lk_add_voxel_training,  lk_add_pixels,
                                               lk_add_upscaler,        lk_add_upscaler_pipeline,
                                               lk_add_upscaler_scenes, lk_add_upscaler_motion,
                                               lk_add_voxel_codec};
    PyObject *module = PyModule_Create(&definition);
    for (size_t i = 0; module && i < sizeof parts / sizeof *parts; i++) {
        if (parts[i](module) < 0) {
            Py_CLEAR(module);
        }
    }
    return module;
}
