#include "spheres_scene.h"

static bool is_within(int64_t value, int64_t least, int64_t most) {
    return least <= value && value <= most;
}

int lk_read_settings(lk_sphere_scene *scene, PyObject *settings) {
    int orthographic, pulsar_rays, pulsar_gradient;
    *scene = (lk_sphere_scene){0};
    if (!PyArg_Parse(settings, "(iiipfffffiipp)", &scene->views, &scene->width, &scene->height,
                     &orthographic, &scene->gamma, &scene->near, &scene->far,
                     &scene->background_depth, &scene->allowed_difference, &scene->max_hits,
                     &scene->track, &pulsar_rays, &pulsar_gradient)) {
        return -1;
    }
    scene->orthographic = orthographic;
    scene->pulsar_rays = pulsar_rays;
    scene->pulsar_gradient = pulsar_gradient;
    if (!is_within(scene->views, 1, LK_SPHERES_MAX_VIEWS) ||
        !is_within(scene->width, 1, LK_SPHERES_MAX_SIDE) ||
        !is_within(scene->height, 1, LK_SPHERES_MAX_SIDE) ||
        (int64_t)scene->views * scene->width * scene->height > LK_SPHERES_MAX_ITEMS) {
        PyErr_Format(PyExc_ValueError,
                     "render: camera must be 1 to %d views of up to %d pixels a side and 2^30 in "
                     "all, got %d of %dx%d",
                     LK_SPHERES_MAX_VIEWS, LK_SPHERES_MAX_SIDE, scene->views, scene->width,
                     scene->height);
        return -1;
    }
    if (!is_within(scene->track, pulsar_gradient, LK_SPHERES_MAX_TRACK) || scene->max_hits < 0 ||
        !(scene->near >= 0 && scene->near < scene->far && scene->far < INFINITY)) {
        PyErr_SetString(PyExc_ValueError,
                        "render: track, max_hits, or near and far as float32, are out of range");
        return -1;
    }
    return 0;
}

int lk_set_sphere_counts(lk_sphere_scene *scene, int64_t count, int64_t channels) {
    if (!is_within(count, 0, LK_SPHERES_MAX_ITEMS / scene->views)) {
        PyErr_Format(PyExc_ValueError,
                     "render: centers times views must be at most 2^30, got %lld times %d",
                     (long long)count, scene->views);
        return -1;
    }
    if (!is_within(channels, 1, LK_SPHERES_MAX_CHANNELS)) {
        PyErr_Format(PyExc_ValueError, "render: features must have 1 to %d channels, got %lld",
                     LK_SPHERES_MAX_CHANNELS, (long long)channels);
        return -1;
    }
    scene->count = (int)count;
    scene->channels = (int)channels;
    return 0;
}

lk_per_sphere lk_per_sphere_of(const lk_tensor *tensor) {
    return (lk_per_sphere){tensor->data, tensor->strides[0], tensor->strides[1],
                           tensor->strides[2]};
}

lk_per_pixel lk_per_pixel_of(const lk_tensor *tensor) {
    return (lk_per_pixel){tensor->data, tensor->strides[0], tensor->strides[1], tensor->strides[2],
                          tensor->strides[3]};
}

int lk_begin_scene(lk_call *call, lk_sphere_scene *scene, PyObject *tensors, PyObject *stream,
                   PyObject *settings) {
    if (lk_read_settings(scene, settings) < 0) {
        return -1;
    }
    lk_name_size(&call->sizes, "B", scene->views, "camera");
    lk_name_size(&call->sizes, "H", scene->height, "camera");
    lk_name_size(&call->sizes, "W", scene->width, "camera");
    lk_name_size(&call->sizes, "track", scene->track, "the option");
    if (lk_call_begin(call, tensors, stream) < 0) {
        return -1;
    }
    const lk_tensor *t = call->tensors;
    if (lk_set_sphere_counts(scene, t[LK_CENTERS].shape[1], t[LK_FEATURES].shape[2]) < 0) {
        lk_call_abandon(call);
        return -1;
    }
    scene->centers = lk_per_sphere_of(&t[LK_CENTERS]);
    scene->radii = lk_per_sphere_of(&t[LK_RADII]);
    scene->features = lk_per_sphere_of(&t[LK_FEATURES]);
    scene->opacity = lk_per_sphere_of(&t[LK_OPACITY]);
    scene->background = lk_per_pixel_of(&t[LK_BACKGROUND]);
    return 0;
}
