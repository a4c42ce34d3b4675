/* Chooses among the builds of one kernel. Files named *_cpu.c are compiled once per instruction
   set with LK_LEVEL set to its name; *.cu files supply the GPU's. All share one signature:

       lk_status name_<build>(const Args *args, lk_target target)                              */
#ifndef LK_CORE_DISPATCH_H
#define LK_CORE_DISPATCH_H

#include "core/common.h"

typedef enum { LK_BASELINE, LK_X86_64_V3, LK_X86_64_V4 } lk_level;

LK_API lk_level lk_best_cpu_level(void);
LK_API lk_level lk_cpu_level(void);
/* `level` must not exceed lk_best_cpu_level(). */
LK_API void lk_set_cpu_level(lk_level level);

LK_API lk_status lk_zero(void *data, size_t bytes, lk_target target);

#define LK_JOIN(name, level) name##_##level
#define LK_JOIN_EXPANDED(name, level) LK_JOIN(name, level)
#define LK_CPU_BUILD(name) LK_JOIN_EXPANDED(name, LK_LEVEL)

#define LK_DECLARE_KERNEL(name, Args)                                                              \
    LK_API lk_status name##_baseline(const Args *args, lk_target target);                          \
    LK_API lk_status name##_v3(const Args *args, lk_target target);                                \
    LK_API lk_status name##_v4(const Args *args, lk_target target);                                \
    LK_API lk_status name##_cuda(const Args *args, lk_target target)

#ifdef __x86_64__
#define LK_CPU_KERNEL(name)                                                                        \
    (lk_cpu_level() == LK_X86_64_V4   ? name##_v4                                                  \
     : lk_cpu_level() == LK_X86_64_V3 ? name##_v3                                                  \
                                      : name##_baseline)
#else
#define LK_CPU_KERNEL(name) name##_baseline
#endif

#if LK_WITH_CUDA
#define LK_RUN(name, args, target)                                                                 \
    ((target).device == LK_CPU ? LK_CPU_KERNEL(name)(args, target) : name##_cuda(args, target))
#else
#define LK_RUN(name, args, target)                                                                 \
    ((target).device == LK_CPU ? LK_CPU_KERNEL(name)(args, target) : LK_BUILT_WITHOUT_CUDA)
#endif

#endif
