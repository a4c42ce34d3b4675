/* Differentiable spheres: the C interface. docs/sphere-model.md states the mathematics.
   Every pointer is to memory on the target's device unless its comment says otherwise. */
#ifndef LK_SPHERES_H
#define LK_SPHERES_H

#include "core/camera.h"

enum {
    LK_SPHERES_MAX_SIDE = 16384,
    LK_SPHERES_MAX_VIEWS = 4096,
    LK_SPHERES_MAX_CHANNELS = 4096,
    LK_SPHERES_MAX_TRACK = 128,
    LK_SPHERES_MAX_ITEMS = 1 << 30, /* views times spheres, and views times pixels */
};

/* A value, or a row of them, for each sphere. Strides count floats; views share data at 0. */
typedef struct {
    float *data;
    int64_t view, sphere, channel;
} lk_per_sphere;

/* Likewise for each pixel. NULL data reads as zeros. */
typedef struct {
    const float *data;
    int64_t view, row, column, channel;
} lk_per_pixel;

typedef struct {
    int count, channels, views, width, height;
    lk_per_sphere centers, radii, features;
    lk_per_sphere opacity; /* NULL data reads as ones */
    lk_per_pixel background;

    bool orthographic;
    float gamma, near, far, background_depth;
    float allowed_difference; /* hits that weigh less than this share of a pixel may be skipped */
    int max_hits;             /* blend only so many of the nearest; 0 for all */
    int track;                /* nearest hits to list for each pixel */
    bool pulsar_rays;         /* orthographic rays lie half a pixel up and left */
    bool pulsar_gradient;     /* truncated, averaged and scaled as in docs/pulsar.md */
} lk_sphere_scene;

/* Outputs are contiguous, [views, height, width, ...]. Those after alpha may be NULL. */
typedef struct {
    lk_sphere_scene scene;
    const lk_camera *cameras; /* [views] */
    bool cameras_on_host;
    const float *poses; /* NULL, or [views, 4, 4] to use in place of the host cameras' own */
    float *color, *depth, *alpha;
    int32_t *ids;            /* [.., track], nearest first; -1 where there are fewer */
    float *depths, *weights; /* [.., track]; -1 and 0 there */
    int32_t *hits;
    float *state;  /* [.., 3]: the largest exponent, the sum of weights, the largest key */
    void *trace;   /* lk_spheres_trace_bytes(): what the backward pass needs */
    void *scratch; /* lk_spheres_render_scratch_bytes() */
} lk_spheres_render_args;

/* The size queries read only the scene's sizes and options. */
LK_API size_t lk_spheres_trace_bytes(const lk_sphere_scene *scene);
LK_API size_t lk_spheres_render_scratch_bytes(const lk_sphere_scene *scene);
LK_API lk_status lk_spheres_render(const lk_spheres_render_args *args, lk_target target);

typedef struct {
    lk_sphere_scene scene;
    const float *color, *depth, *alpha; /* as rendered */
    void *trace;                        /* likewise; it is only read */
    lk_per_pixel color_gradient, depth_gradient, alpha_gradient;
    /* Contiguous, and overwritten. With a view stride of 0 they sum over views. Opacity's data may
       be NULL. */
    lk_per_sphere to_centers, to_radii, to_features, to_opacity;
    float *to_cameras;  /* [views, LK_CAMERA_FLOATS], or NULL */
    bool poses_only;    /* zero the intrinsics' entries, which leaves the gradient of a 4x4 pose */
    bool deterministic; /* the CPU always is, and so is a single view */
    void *scratch;      /* lk_spheres_backward_scratch_bytes() */
} lk_spheres_backward_args;

/* `with_depth`: there is a depth_gradient. */
LK_API size_t lk_spheres_backward_scratch_bytes(const lk_sphere_scene *scene, bool with_depth);
LK_API lk_status lk_spheres_backward(const lk_spheres_backward_args *args, lk_target target);

/* Finds the values that rendering would leave out or clamp. Reads the count, views and spheres. */
typedef struct {
    lk_sphere_scene scene;
    int32_t *problems; /* [2]: receives LK_BAD_* bits, and a 0 for pulsar.h to use */
} lk_spheres_check_args;

enum { LK_BAD_CENTER = 1, LK_BAD_RADIUS = 2, LK_BAD_OPACITY = 4 };

LK_API lk_status lk_spheres_check(const lk_spheres_check_args *args, lk_target target);

#endif
