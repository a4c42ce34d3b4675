/* Fitting a grid to images, in rounds of steps.

   A step has no gradient buffer and no second pass over its rays. While a ray is rendered, each
   voxel that it visits gets a record, which is pushed on that row's list. The gradient is linear in
   the ray's error, so a record holds the coefficients and is complete before the error is known.
   The update then walks each row's list. It sums in integers, so the order of a list does not
   matter and a run repeats bit for bit. */
#ifndef LK_VOXELS_FIT_H
#define LK_VOXELS_FIT_H

#include "voxels/ray.h"

enum { LK_FIT_COLUMNS = LK_MAX_WIDTH + 1, LK_SHARED_MOMENTS = 4, LK_MAX_ROUND = 256 };

enum { LK_IGNORED_PIXEL = 1 }; /* transparent, so its colour is free to mean this */

/* What changes from step to step. Weights are those of the mean squared error's gradient. */
typedef struct {
    float density_rate, color_rate;
    float density_variation, color_variation; /* of each term of the total variation */
    float background_density_rate, background_color_rate;
} lk_voxel_rates;

typedef struct {
    lk_camera camera;
    lk_lens lens;
    float gain[3]; /* its image over the scene's colours */
} lk_fit_camera;

typedef struct {
    float *moments;        /* [rows, layers, 2]: colour's, then density's */
    const int32_t *texels; /* [rows]: where each row lies */
    float radius;          /* of the unit sphere, in the world */
    float density_variation, color_variation, epsilon;
} lk_background_fit;

typedef struct {
    int64_t start; /* its first pixel; increasing */
    int64_t width, orthographic;
} lk_fit_image;

typedef struct {
    lk_grid grid; /* with nine harmonics; its values and occupancy are written */
    lk_march march;
    float *moments; /* [rows, moment_count]: density's, then each channel's or each harmonic's */
    int moment_count;
    const int32_t *voxels;        /* [rows]: where each row lies */
    lk_background_fit background; /* if the grid has one, whose data is aligned and written */

    int image_count;
    int64_t pixel_count;
    const uint32_t *pixels; /* RGBA bytes with straight alpha, image after image */
    int masked;             /* LK_IGNORED_PIXEL has that meaning */
    const lk_fit_camera *cameras;
    const lk_fit_image *images;

    uint64_t seed, first_ray; /* first_ray counts the rays of all earlier steps */
    int first_step, steps, rays;
    const lk_voxel_rates *schedule; /* [steps], on the host */
    int stratified;                 /* spread a step's pixels evenly, rather than draw each alone */
    float alpha_weight, beta, sparsity;
    float spread; /* per unit of the box's coordinates */
    float decay, density_epsilon, color_epsilon;
    float growth; /* of the density's rate, for each unit of a voxel's optical depth */
    float band_rates[3], band_decay[3]; /* for harmonics of each degree, times the colour's rate */
    int slices; /* a step applies total variation to one of this many runs of rows; 0 for none */
    float density_smoothing; /* total variation's epsilon, in the world's units */

    /* A step that needs more records than this changes nothing, and neither do the later ones. */
    int capacity;
    int64_t *record_counts; /* [steps] */
    double *squared_errors; /* [steps]: summed over rays and channels */
    void *workspace;
} lk_voxel_fit_args;

/* Depends on the shape, rows, rays, slices and capacity, and the background's rows and layers. */
LK_API size_t lk_voxel_fit_bytes(const lk_voxel_fit_args *args);
LK_API lk_status lk_voxel_fit(const lk_voxel_fit_args *args, lk_target target);

typedef struct __attribute__((aligned(32))) {
    int32_t next; /* one more than the index of the row's previous record; 0 ends the list */
    int32_t ray;
    /* Sums over the visit's samples, with trilinear weights. */
    float through[3];   /* the ray's colour if all behind the sample were like it */
    float share;        /* 1 */
    uint32_t packed[2]; /* bfloat16: the sample's weight in each channel, and its density's own
                           gradient */
} lk_record;

typedef struct __attribute__((aligned(32))) {
    float direction[3], length;
    float error[3];  /* the gradient of its colour, without the factor 2 / (3 rays) */
    float thickness; /* what each sample's optical depth gets, besides error . through */
} lk_ray_error;

typedef struct __attribute__((aligned(16))) {
    lk_ray ray;
    int first;  /* sample that may not be empty */
    int number; /* within the step */
} lk_drawn_ray;

/* A ray that has passed the grid. */
typedef struct __attribute__((aligned(32))) {
    float color[3], light;
    float thickness; /* as in lk_ray_error, so far */
    uint32_t pixel;
    int image; /* -1 if the ray is to be ignored */
} lk_traced_ray;

typedef struct {
    lk_items items; /* the rows that total variation is applied to, or a background's elements */
    int first_smoothed;     /* row */
    lk_voxel_fit_args call; /* with black behind the grid */
    float backdrop[3];      /* the colour that is really there */
    int index;              /* within the round */
    lk_voxel_rates rates;
    int32_t *heads; /* [rows]: as lk_record.next */
    lk_record *records;
    lk_traced_ray *traced;  /* [rays] */
    lk_ray_error *errors;   /* [rays] */
    lk_drawn_ray *queue;    /* [rays]: those that may hit something. The GPU's alone */
    int *queue_lengths;     /* [steps] */
    float *variation;       /* [items, LK_FIT_COLUMNS] */
    int64_t *to_background; /* like its data */
} lk_voxel_step;

LK_DECLARE_KERNEL(lk_voxel_fit_trace, lk_voxel_step);
LK_DECLARE_KERNEL(lk_voxel_fit_judge, lk_voxel_step);
LK_DECLARE_KERNEL(lk_background_fit_smooth, lk_voxel_step);
LK_DECLARE_KERNEL(lk_background_fit_update, lk_voxel_step);
LK_DECLARE_KERNEL(lk_voxel_fit_smooth, lk_voxel_step);
LK_DECLARE_KERNEL(lk_voxel_fit_update, lk_voxel_step);

LK_INLINE bool lk_overflowed(const lk_voxel_step *step, int index) {
    return index >= 0 && step->call.record_counts[index] > step->call.capacity;
}

#endif
