/* Pulsar's cameras on the CPU. */
#include "spheres/pulsar.h"

lk_status LK_CPU_BUILD(lk_convert_cameras)(const lk_pulsar_args *args, lk_target target) {
    (void)target;
    for (int view = 0; view < args->views; view++) {
        for (int entry = 0; args->to_vectors && entry < args->length; entry++) {
            lk_pull_back_camera(args, view, entry);
        }
        if (args->cameras) {
            int32_t focal;
            args->status[0] |= lk_convert_camera(args, view, &focal);
            args->status[1] = lk_max(args->status[1], focal);
        }
    }
    return LK_OK;
}
