#include "core/dispatch.h"

#include <stdatomic.h>
#include <string.h>

#include "core/gpu.h"

static atomic_int chosen_level = LK_BASELINE;

lk_level lk_best_cpu_level(void) {
#ifdef __x86_64__
    /* Feature by feature, as compilers before GCC 12 and Clang 19 cannot test a level by name. */
    const bool v3 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
    const bool v4 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512cd") && __builtin_cpu_supports("avx512dq") &&
                    __builtin_cpu_supports("avx512vl");
    if (v3) {
        return v4 ? LK_X86_64_V4 : LK_X86_64_V3;
    }
#endif
    return LK_BASELINE;
}

lk_level lk_cpu_level(void) {
    return (lk_level)chosen_level;
}

void lk_set_cpu_level(lk_level level) {
    chosen_level = level;
}

lk_status lk_zero(void *data, size_t bytes, lk_target target) {
    if (bytes == 0) {
        return LK_OK;
    }
    if (target.device != LK_CPU) {
        return lk_gpu_zero(data, bytes, target.stream);
    }
    memset(data, 0, bytes);
    return LK_OK;
}
