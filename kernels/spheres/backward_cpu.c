/* The backward pass on the CPU. Views take turns, and a task owns whole spheres, so no two threads
   add to one gradient and the result never varies. */
#include "core/pool.h"
#include "spheres/stages.h"

enum { MAX_TASKS = 256, STRIPE = 4 }; /* tasks take spheres in turn, to share out the large ones */

typedef struct {
    const lk_differentiate_args *args;
    int view, tasks;
} view_job;

static void find_slopes(const void *context, int task) {
    const lk_differentiate_args *args = context;
    const lk_sphere_scene *scene = &args->call.scene;
    for (int x = 0; x < scene->width; x++) {
        lk_find_slope(args, args->quads, task / scene->height, x, task % scene->height);
    }
}

LK_INLINE float factor(const lk_quad *quads, int64_t plane, unsigned channel) {
    return quads[(channel + 1) / 4 * plane].values[(channel + 1) % 4];
}

LK_INLINE void differentiate_sphere(const view_job *job, lk_lens lens, uint32_t place,
                                    float *camera_sums, bool orthographic) {
    const lk_differentiate_args *args = job->args;
    const lk_spheres_backward_args *call = &args->call;
    const lk_sphere_scene *scene = &call->scene;
    const int view = job->view, sphere = args->trace.spheres[place], channels = scene->channels;
    const bool pulsar = scene->pulsar_gradient;
    lens.orthographic = orthographic;
    const lk_camera *camera = &args->trace.views[view].camera;
    const lk_binned binned = lk_bin(scene, camera, &lens, view, sphere);
    const lk_ball ball = lk_ball_at(&lens, binned.placed, lk_opacity_of(scene, view, sphere));
    const lk_box box = binned.box;
    const float area = pulsar ? lk_pulsar_area(scene, &lens, binned.placed) : 1.0f;
    const int64_t plane = lk_pixel_count(scene);
    const float *features = lk_sphere_at(scene->features, view, sphere);
    float to_features[LK_SPHERES_MAX_CHANNELS];
    memset(to_features, 0, sizeof(float) * channels);

    lk_ball_sums sums = {0};
    for (int y = box.top; y <= box.bottom; y++) {
        for (int x = box.left; x <= box.right; x++) {
            const int64_t pixel = lk_pixel_index(scene, view, x, y);
            const lk_ray ray = lk_ray_of(&lens, (float)x, (float)y);
            const lk_hit hit = lk_hit_of(&lens, ray, ball);
            if (!hit.found || !lk_was_blended(&args->trace, &lens, pixel, sphere, ball) ||
                (pulsar && lk_rank(hit.depth, sphere) > args->trace.last_tracked[pixel])) {
                continue;
            }
            const lk_quad *quads = &args->slopes[pixel];
            float shade = 0.0f;
            for (int c = 0; c < channels; c++) {
                shade =
                    lk_fma(factor(quads, plane, c), features[c * scene->features.channel], shade);
            }
            const lk_pixel_state state = args->trace.pixels[pixel];
            const bool deep = call->depth_gradient.data != NULL;
            const lk_pixel_slope slope = {state.top, state.total, quads->values[0],
                                          deep ? args->depth_slopes[pixel] : 0};
            const float weight = lk_add_hit_gradient(&sums, &lens, ray, ball, hit, slope, shade,
                                                     deep, pulsar, area == 0.0f);
            for (int c = 0; c < channels; c++) {
                to_features[c] += weight * factor(quads, plane, c);
            }
        }
    }
    if (sums.count == 0.0f) {
        return;
    }

    const float scale = pulsar ? 1.0f / sums.count : 1.0f;
    const lk_vec3 seen = lk_aim_gradient(&lens, ball, &sums);
    const lk_vec3 moved = lk_center_gradient(scene, camera, seen);
    float *center = lk_sphere_at(call->to_centers, view, sphere);
    center[0] += scale * moved.x;
    center[1] += scale * moved.y;
    center[2] += scale * moved.z;
    *lk_sphere_at(call->to_radii, view, sphere) += scale * sums.radius;
    for (int c = 0; c < channels; c++) {
        lk_sphere_at(call->to_features, view, sphere)[c] += scale * to_features[c];
    }
    if (call->to_opacity.data && ball.opacity == lk_opacity_of(scene, view, sphere)) {
        *lk_sphere_at(call->to_opacity, view, sphere) += scale * sums.opacity;
    }
    const float share = pulsar ? LK_PULSAR_CAMERA_SCALE * area * scale : 1.0f;
    lk_add_pose_terms(camera_sums, lk_rotate_to_world(camera, binned.placed.center), seen, moved,
                      share);
    lk_add_lens_terms(camera_sums, &lens, &sums, area, share);
}

static void differentiate_spheres(const void *context, int task) {
    const view_job *job = context;
    const lk_trace *trace = &job->args->trace;
    const lk_sphere_scene *scene = &job->args->call.scene;
    const lk_lens lens = trace->views[job->view].lens;
    const lk_run run = lk_level_run(trace, job->view, 0, trace->levels);
    float camera_sums[LK_CAMERA_SUMS] = {0};
    for (uint32_t first = run.begin + task * STRIPE; first < run.end;
         first += job->tasks * STRIPE) {
        for (uint32_t place = first; place < first + STRIPE && place < run.end; place++) {
            if (scene->orthographic) {
                differentiate_sphere(job, lens, place, camera_sums, true);
            } else {
                differentiate_sphere(job, lens, place, camera_sums, false);
            }
        }
    }
    memcpy(&job->args->camera_sums[task * LK_CAMERA_SUMS], camera_sums, sizeof camera_sums);
}

lk_status LK_CPU_BUILD(lk_differentiate_spheres)(const lk_differentiate_args *args,
                                                 lk_target target) {
    (void)target;
    const lk_sphere_scene *scene = &args->call.scene;
    lk_clear_sums(args, 0, 1);
    lk_parallel_for(scene->views * scene->height, find_slopes, args);
    for (int view = 0; view < scene->views; view++) {
        const view_job job = {args, view, lk_min(args->small_workers, MAX_TASKS)};
        lk_parallel_for(job.tasks, differentiate_spheres, &job);
        double totals[LK_CAMERA_SUMS] = {0};
        for (int i = 0; i < job.tasks * LK_CAMERA_SUMS; i++) {
            totals[i % LK_CAMERA_SUMS] += args->camera_sums[i];
        }
        for (int i = 0; args->call.to_cameras && i < LK_CAMERA_FLOATS; i++) {
            lk_write_camera_gradient(&args->call, view, i, totals[i], totals[LK_CAMERA_FLOATS]);
        }
    }
    return LK_OK;
}
