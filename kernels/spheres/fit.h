/* Fitting coloured spheres to posed RGBA images: the C interface, and one step's formulas. */
#ifndef LK_SPHERES_FIT_H
#define LK_SPHERES_FIT_H

#include "core/dispatch.h"
#include "spheres/math.h"

/* A sphere's row of parameters. */
enum { LK_FIT_RADIUS = 3, LK_FIT_COLOR = 4, LK_FIT_OPACITY = 7, LK_FIT_FLOATS = 8 };

typedef struct {
    float view; /* which image */
    float gamma;
    float center_rate, radius_rate; /* in radii of the sphere that moves */
    float color_rate, opacity_rate;
    float least_radius, most_radius;
    float carve;   /* how far a sphere retreats from the outside of a silhouette, in radii */
    float epsilon; /* Adam's; gradients are sums over pixels */
} lk_fit_entry;

typedef struct {
    lk_sphere_scene scene; /* one view; its count, size, depths and projection are read */
    int images;
    int samples;              /* each side of an image's pixel spans so many of the scene's */
    const uint8_t *pixels;    /* [images, rows, columns, 4], straight alpha; see lk_is_ignored */
    const lk_camera *cameras; /* [images] */
    const float *background;  /* [3] */
    float *parameters;        /* [count, LK_FIT_FLOATS], aligned to 16 bytes */
    float *moments;           /* [2, count, LK_FIT_FLOATS], likewise */
    double *squared_error;    /* [1], added to */
    void *workspace;          /* lk_spheres_fit_bytes() */
    int steps;
    const lk_fit_entry *schedule; /* [steps], on the host */
    bool deterministic;           /* changes nothing, as a step has one view */
} lk_spheres_fit_args;

LK_API size_t lk_spheres_fit_bytes(const lk_sphere_scene *scene);
LK_API lk_status lk_spheres_fit(const lk_spheres_fit_args *args, lk_target target);

typedef struct {
    lk_spheres_fit_args call;
    lk_fit_entry entry;
    const uint8_t *image;
    const lk_camera *camera;
    const float *color;
    float *color_gradient;
    const float *to_centers, *to_radii, *to_colors, *to_opacity;
} lk_fit_step_args;

/* A transparent pixel needs no colour, so its red says whether it is to be left out of the fit. */
LK_INLINE bool lk_is_ignored(const uint8_t *rgba) {
    return rgba[3] == 0 && rgba[0] != 0;
}

LK_INLINE int lk_image_pixels(const lk_spheres_fit_args *call) {
    return (call->scene.width / call->samples) * (call->scene.height / call->samples);
}

/* The gradient of half the squared error of one pixel of the image, which is compared with the mean
   of its samples. Returns the squared error. */
LK_INLINE float lk_fit_pixel(const lk_fit_step_args *args, int pixel) {
    const int samples = args->call.samples, width = args->call.scene.width;
    const int row = pixel / (width / samples);
    const int first = 3 * samples * (pixel + row * (width - width / samples));
    const float share = lk_inverse((float)(samples * samples));
    float sums[3] = {0.0f, 0.0f, 0.0f}, slopes[3], squared = 0.0f;
    for (int y = 0; y < samples; y++) {
        for (int x = 0; x < samples; x++) {
            for (int c = 0; c < 3; c++) {
                sums[c] += args->color[first + 3 * (y * width + x) + c];
            }
        }
    }
    const uint8_t *rgba = &args->image[4 * (int64_t)pixel];
    const float alpha = (float)rgba[3] * (1.0f / 255.0f);
    for (int c = 0; c < 3; c++) {
        const float truth =
            (float)rgba[c] * (1.0f / 255.0f) * alpha + args->call.background[c] * (1.0f - alpha);
        const float error = lk_is_ignored(rgba) ? 0.0f : sums[c] * share - truth;
        slopes[c] = error * share;
        squared += error * error;
    }
    for (int y = 0; y < samples; y++) {
        for (int x = 0; x < samples; x++) {
            for (int c = 0; c < 3; c++) {
                args->color_gradient[first + 3 * (y * width + x) + c] = slopes[c];
            }
        }
    }
    return squared;
}

/* How transparent the image is at a point of the camera's frame; 0 outside it or if ignored. */
LK_INLINE float lk_transparency_at(const lk_fit_step_args *args, lk_vec3 point) {
    const lk_sphere_scene *scene = &args->call.scene;
    const float scale = scene->orthographic ? 1.0f : lk_inverse(point.z);
    const float x = point.x * scale * args->camera->fx + args->camera->cx;
    const float y = point.y * scale * args->camera->fy + args->camera->cy;
    if (!(point.z > 0.0f && x >= 0.0f && y >= 0.0f && x < (float)scene->width &&
          y < (float)scene->height)) {
        return 0.0f;
    }
    const unsigned samples = args->call.samples;
    const int64_t pixel = (unsigned)y / samples * (scene->width / samples) + (unsigned)x / samples;
    const uint8_t *rgba = &args->image[4 * pixel];
    return rgba[3] < 128 && !lk_is_ignored(rgba) ? 1.0f : 0.0f;
}

/* A pixel's colour jumps at a sphere's rim, so silhouettes have no gradient. Instead, each of eight
   points of the rim that lies on the transparent part of the image pushes the sphere in. */
LK_INLINE void lk_carve(const lk_fit_step_args *args, float *row) {
    const lk_vec3 center = lk_vec(row[0], row[1], row[2]);
    const lk_vec3 seen = lk_rotate_to_camera(args->camera, lk_from_eye(args->camera, center));
    const float radius = row[LK_FIT_RADIUS];
    lk_vec3 spoke = lk_vec(radius, 0.0f, 0.0f), push = lk_vec(0.0f, 0.0f, 0.0f);
    float outside = 0.0f;
    for (int i = 0; i < 8; i++) {
        const float share = lk_transparency_at(args, lk_add_scaled(seen, 1.0f, spoke)) / 8.0f;
        push = lk_add_scaled(push, -share, spoke);
        outside += share;
        spoke = lk_vec(0.70710678f * (spoke.x - spoke.y), 0.70710678f * (spoke.x + spoke.y), 0.0f);
    }
    const lk_vec3 moved =
        lk_add_scaled(center, args->entry.carve, lk_rotate_to_world(args->camera, push));
    row[0] = moved.x;
    row[1] = moved.y;
    row[2] = moved.z;
    row[LK_FIT_RADIUS] *= 1.0f - 0.25f * args->entry.carve * outside;
    row[LK_FIT_OPACITY] *= outside == 1.0f && args->entry.carve > 0.0f ? 0.5f : 1.0f;
}

/* A sphere's row, or a value for each entry of it. */
typedef struct __attribute__((aligned(16))) {
    float at[LK_FIT_FLOATS];
} lk_fit_row;

/* That of the centre and the radius is by lengths in radii. */
LK_INLINE lk_fit_row lk_fit_gradient(const lk_fit_step_args *args, int64_t sphere, float radius) {
    const float *center = &args->to_centers[3 * sphere], *color = &args->to_colors[3 * sphere];
    const lk_fit_row gradient = {{center[0] * radius, center[1] * radius, center[2] * radius,
                                  args->to_radii[sphere] * radius, color[0], color[1], color[2],
                                  args->to_opacity[sphere]}};
    return gradient;
}

/* Adam without bias correction, whose steps are limited to the rate instead. */
LK_INLINE void lk_fit_sphere(const lk_fit_step_args *args, int sphere) {
    const lk_fit_entry *entry = &args->entry;
    const int64_t second = (int64_t)args->call.scene.count + sphere;
    lk_fit_row *rows = (lk_fit_row *)args->call.parameters,
               *moments = (lk_fit_row *)args->call.moments;
    lk_fit_row row = rows[sphere];
    lk_fit_row momentum = moments[sphere], variance = moments[second];
    const float radius = row.at[LK_FIT_RADIUS];
    const lk_fit_row found = lk_fit_gradient(args, sphere, radius);
    for (int i = 0; i < LK_FIT_FLOATS; i++) {
        const bool geometry = i <= LK_FIT_RADIUS;
        const float gradient = lk_is_finite(found.at[i] * found.at[i]) ? found.at[i] : 0.0f;
        const float rate = i < LK_FIT_RADIUS    ? entry->center_rate * radius
                           : geometry           ? entry->radius_rate * radius
                           : i < LK_FIT_OPACITY ? entry->color_rate
                                                : entry->opacity_rate;
        /* The floors keep a hidden sphere's moments out of the subnormals. */
        momentum.at[i] += 0.1f * (gradient - momentum.at[i]) + 1e-20f;
        variance.at[i] += 0.005f * (gradient * gradient - variance.at[i]) + 1e-25f;
        const float step = lk_clamp(
            momentum.at[i] * lk_inverse(lk_sqrt(variance.at[i]) + entry->epsilon), -1.0f, 1.0f);
        const float value = row.at[i] - rate * step;
        row.at[i] = geometry ? value : lk_clamp(value, 0.0f, 1.0f);
    }
    lk_carve(args, row.at);
    row.at[LK_FIT_RADIUS] =
        lk_clamp(row.at[LK_FIT_RADIUS], entry->least_radius, entry->most_radius);
    rows[sphere] = row;
    moments[sphere] = momentum;
    moments[second] = variance;
}

LK_DECLARE_KERNEL(lk_fit_loss, lk_fit_step_args);
LK_DECLARE_KERNEL(lk_fit_update, lk_fit_step_args);

#endif
