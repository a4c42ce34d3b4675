/* The loss and the update of a fitting step, on the CPU. */
#include "core/pool.h"
#include "spheres/fit.h"

enum { LOSS_TASKS = 32, SPHERES_PER_TASK = 1024 };

typedef struct {
    const lk_fit_step_args *args;
    double *errors; /* one for each task */
} loss_job;

static void find_loss(const void *context, int task) {
    const loss_job *job = context;
    const int64_t pixels = lk_image_pixels(&job->args->call);
    double sum = 0.0;
    for (int64_t pixel = pixels * task / LOSS_TASKS; pixel < pixels * (task + 1) / LOSS_TASKS;
         pixel++) {
        sum += lk_fit_pixel(job->args, (int)pixel);
    }
    job->errors[task] = sum;
}

lk_status LK_CPU_BUILD(lk_fit_loss)(const lk_fit_step_args *args, lk_target target) {
    (void)target;
    double errors[LOSS_TASKS] = {0};
    lk_parallel_for(LOSS_TASKS, find_loss, &(loss_job){args, errors});
    for (int task = 0; task < LOSS_TASKS; task++) {
        *args->call.squared_error += errors[task];
    }
    return LK_OK;
}

static void update_spheres(const void *context, int task) {
    const lk_fit_step_args *args = context;
    const int end = lk_min((task + 1) * SPHERES_PER_TASK, args->call.scene.count);
    for (int sphere = task * SPHERES_PER_TASK; sphere < end; sphere++) {
        lk_fit_sphere(args, sphere);
    }
}

lk_status LK_CPU_BUILD(lk_fit_update)(const lk_fit_step_args *args, lk_target target) {
    (void)target;
    lk_parallel_for(lk_ceil_div(args->call.scene.count, SPHERES_PER_TASK), update_spheres, args);
    return LK_OK;
}
