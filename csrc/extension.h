/* Python, NumPy and DLPack, configured alike for every file of the extension. Include it first. */
#ifndef LK_EXTENSION_H
#define LK_EXTENSION_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_1_23_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL lk_numpy_api
#ifndef LK_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include <dlpack/dlpack.h>

_Static_assert(DLPACK_MAJOR_VERSION == 1 && DLPACK_MINOR_VERSION >= 3, "needs dlpack.h 1.3");

#include "core/common.h"

/* Sets MemoryError or RuntimeError for a failed status, and returns NULL. */
PyObject *lk_raise(const char *operation, lk_status status);

/* Runs `statement` without the GIL. */
#define LK_WITHOUT_GIL(statement)                                                                  \
    do {                                                                                           \
        PyThreadState *lk_thread = PyEval_SaveThread();                                            \
        statement;                                                                                 \
        PyEval_RestoreThread(lk_thread);                                                           \
    } while (0)

/* Each adds its functions, types and constants to the module. They return -1 on failure. */
int lk_add_array(PyObject *module);
int lk_add_pixels(PyObject *module);
int lk_add_pulsar(PyObject *module);
int lk_add_spheres(PyObject *module);
int lk_add_system(PyObject *module);
int lk_add_textures(PyObject *module);
int lk_add_texture_training(PyObject *module);
int lk_add_upscaler(PyObject *module);
int lk_add_upscaler_pipeline(PyObject *module);
int lk_add_upscaler_scenes(PyObject *module);
int lk_add_upscaler_motion(PyObject *module);
int lk_add_voxel_backgrounds(PyObject *module);
int lk_add_voxel_codec(PyObject *module);
int lk_add_voxel_rays(PyObject *module);
int lk_add_voxel_sampling(PyObject *module);
int lk_add_voxel_training(PyObject *module);
int lk_add_voxel_volumes(PyObject *module);

#endif
