/* A batch of fitting steps: render, loss, backward, update. */
#include "spheres/fit.h"

#include "core/arena.h"

typedef struct {
    lk_spheres_render_args render;
    lk_spheres_backward_args backward;
    float *color_gradient;
} fit_buffers;

static lk_per_sphere take_gradient(lk_arena *arena, int count, int floats) {
    return (lk_per_sphere){lk_arena_take(arena, sizeof(float) * floats * count), 0, floats, 1};
}

static fit_buffers carve(const lk_sphere_scene *scene, lk_arena *arena) {
    const size_t plane = sizeof(float) * scene->width * scene->height;
    fit_buffers buffers = {.render.scene = *scene};
    buffers.backward.color = buffers.render.color = lk_arena_take(arena, 3 * plane);
    buffers.backward.depth = buffers.render.depth = lk_arena_take(arena, plane);
    buffers.backward.alpha = buffers.render.alpha = lk_arena_take(arena, plane);
    buffers.backward.trace = buffers.render.trace =
        lk_arena_take(arena, lk_spheres_trace_bytes(scene));
    buffers.render.scratch = lk_arena_take(arena, lk_spheres_render_scratch_bytes(scene));
    buffers.backward.scratch =
        lk_arena_take(arena, lk_spheres_backward_scratch_bytes(scene, false));
    buffers.color_gradient = lk_arena_take(arena, 3 * plane);
    buffers.backward.color_gradient =
        (lk_per_pixel){buffers.color_gradient, 0, 3 * scene->width, 3, 1};
    buffers.backward.to_centers = take_gradient(arena, scene->count, 3);
    buffers.backward.to_radii = take_gradient(arena, scene->count, 1);
    buffers.backward.to_features = take_gradient(arena, scene->count, 3);
    buffers.backward.to_opacity = take_gradient(arena, scene->count, 1);
    return buffers;
}

size_t lk_spheres_fit_bytes(const lk_sphere_scene *scene) {
    lk_arena arena = {0};
    carve(scene, &arena);
    return lk_arena_size(&arena);
}

lk_status lk_spheres_fit(const lk_spheres_fit_args *args, lk_target target) {
    lk_sphere_scene scene = args->scene;
    scene.centers = (lk_per_sphere){args->parameters, 0, LK_FIT_FLOATS, 1};
    scene.radii = (lk_per_sphere){args->parameters + LK_FIT_RADIUS, 0, LK_FIT_FLOATS, 1};
    scene.features = (lk_per_sphere){args->parameters + LK_FIT_COLOR, 0, LK_FIT_FLOATS, 1};
    scene.opacity = (lk_per_sphere){args->parameters + LK_FIT_OPACITY, 0, LK_FIT_FLOATS, 1};
    scene.background = (lk_per_pixel){.data = args->background, .channel = 1};
    fit_buffers buffers = carve(&scene, &(lk_arena){.base = args->workspace});
    buffers.backward.deterministic = args->deterministic;

    for (int i = 0; i < args->steps; i++) {
        const int view = (int)args->schedule[i].view;
        const lk_fit_step_args step = {.call = *args,
                                       .entry = args->schedule[i],
                                       .image =
                                           args->pixels + (int64_t)view * lk_image_pixels(args) * 4,
                                       .camera = args->cameras + view,
                                       .color = buffers.render.color,
                                       .color_gradient = buffers.color_gradient,
                                       .to_centers = buffers.backward.to_centers.data,
                                       .to_radii = buffers.backward.to_radii.data,
                                       .to_colors = buffers.backward.to_features.data,
                                       .to_opacity = buffers.backward.to_opacity.data};
        scene.gamma = step.entry.gamma;
        buffers.render.scene = buffers.backward.scene = scene;
        buffers.render.cameras = step.camera;
        LK_TRY(lk_spheres_render(&buffers.render, target));
        LK_TRY(LK_RUN(lk_fit_loss, &step, target));
        LK_TRY(lk_spheres_backward(&buffers.backward, target));
        LK_TRY(LK_RUN(lk_fit_update, &step, target));
    }
    return LK_OK;
}
