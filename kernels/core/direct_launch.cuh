/* Launching through the driver, for kernels so short that the host's time counts. It spares the
   runtime's look-up of the kernel, a twentieth of a call beside an H100. */
#ifndef LK_CORE_DIRECT_LAUNCH_CUH
#define LK_CORE_DIRECT_LAUNCH_CUH

#include <cuda.h>
#include <dlfcn.h>

#include "core/launch.cuh"

namespace lk {

/* The runtime has loaded the driver by the time a tensor is on a GPU. Nothing links to it, so that
   the extension imports without one. */
template <typename Function> Function *driver_function(const char *name) {
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<Function *>(driver ? dlsym(driver, name) : nullptr);
}

/* As `launch`. A kernel's handle belongs to one context, and no two ever share an id. */
template <auto Kernel, typename Args>
lk_status launch_directly(launch_shape shape, lk_target target, const Args &args) {
    static const auto context_id = driver_function<decltype(cuCtxGetId)>("cuCtxGetId");
    static const auto start = driver_function<decltype(cuLaunchKernel)>("cuLaunchKernel");
    static thread_local struct {
        unsigned long long context;
        cudaFunction_t handle;
    } known;

    unsigned long long context = 0;
    if (!context_id || !start || context_id(nullptr, &context) != CUDA_SUCCESS) {
        return launch(Kernel, shape, target, args); /* which gives a new thread its context */
    }
    if (!known.handle || known.context != context) {
        known = {context, nullptr};
        LK_TRY(cudaGetFuncBySymbol(&known.handle, reinterpret_cast<const void *>(Kernel)));
    }
    void *arguments[] = {const_cast<Args *>(&args)};
    /* The driver numbers its errors as the runtime does. */
    return start(known.handle, shape.blocks, shape.layers, 1, shape.threads, 1, 1,
                 shape.shared_bytes, static_cast<CUstream>(target.stream), arguments, nullptr);
}

} // namespace lk

#endif
