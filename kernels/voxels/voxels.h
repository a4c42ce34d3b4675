/* Sparse voxel grids: the C API. docs/voxel-model.md gives the mathematics.

   Volumes are [X, Y, Z] in C order, with fewer than 2^31 voxels, so offsets into them are ints.
   Kernels that are only declared here run through LK_RUN. */
#ifndef LK_VOXELS_VOXELS_H
#define LK_VOXELS_VOXELS_H

#include "core/items.h"
#include "core/lens.h"

enum { LK_MAX_SIDE = 16384, LK_MAX_BASIS = 9, LK_MAX_WIDTH = 3 * LK_MAX_BASIS };

typedef struct {
    int side[3];
} lk_shape;

LK_INLINE int lk_volume(lk_shape shape) {
    return shape.side[0] * shape.side[1] * shape.side[2];
}

/* Where a ray may find something, for each block of 4x4x4 cells. It only decides what is skipped,
   so no content can lead a kernel outside its tensors. */
typedef struct {
    uint64_t *cells;   /* bit 16x + 4y + z: that cell has an occupied corner */
    int32_t *distance; /* 0 if any bit is set, or minus the blocks to the nearest such block */
} lk_occupancy;

/* A grid's values, or their gradients. */
typedef struct {
    float *density; /* [rows] */
    float *sh;      /* [rows, 3, basis] */
} lk_rows;

/* As lightkiln.voxels.Frame: a point's coordinates are inverse (point - origin). */
typedef struct {
    float origin[3], inverse[3][3];
} lk_placement;

typedef struct {
    float ndc[2]; /* 0: the grid's box is in the world */
    lk_placement frame;
} lk_frustum;

enum { LK_MAX_BACKGROUND_SIDE = 8192, LK_MAX_LAYERS = 1024 };

/* As lightkiln.voxels.Background. rows * layers is below 2^31. */
typedef struct {
    const int32_t *links; /* [2 side, side]; outside [0, rows): empty. NULL if there is none */
    float *data;          /* [rows, layers, 4] */
    int side, rows, layers;
    lk_placement frame;
} lk_background;

typedef struct {
    lk_shape shape;
    int rows, basis;
    const int32_t *links; /* outside [0, rows): empty. NULL if values.density is a dense volume */
    lk_rows values;
    lk_occupancy occupancy; /* for rays alone */
    float center[3];
    float scale[3]; /* voxels per world unit */
    lk_frustum frustum;
    lk_background background; /* never with a frustum */
} lk_grid;

/* As lightkiln.voxels.Options. */
typedef struct {
    float step_size, sigma_threshold, stop_threshold, near_clip;
    float background[3];
    int last_sample_opaque;
} lk_march;

typedef struct {
    lk_camera camera;
    int width, height, orthographic;
    lk_lens lens;
    float ndc[2]; /* for a grid with no frustum; 0: off */
} lk_view;

/* Dilation and codes */

typedef struct {
    lk_shape shape;
    const uint8_t *mask; /* anything but 0 is set */
    uint8_t *out;
} lk_dilate_args;

LK_DECLARE_KERNEL(lk_voxel_dilate, lk_dilate_args);

typedef struct {
    lk_shape shape;
    const int32_t *links;
    int32_t *out; /* may be `links` */
    void *workspace;
} lk_codes_args;

LK_API size_t lk_skip_codes_bytes(lk_shape shape);
LK_API lk_status lk_skip_codes(const lk_codes_args *args, lk_target target);

LK_API size_t lk_distance_codes_bytes(lk_shape shape);
LK_DECLARE_KERNEL(lk_distance_codes, lk_codes_args);

/* Points `occupancy` into a buffer, which may be NULL, and returns the bytes that it needs. */
LK_API size_t lk_place_occupancy(lk_shape shape, void *buffer, lk_occupancy *occupancy);
LK_API size_t lk_find_occupancy_bytes(lk_shape shape);
/* Fills grid->occupancy. A voxel counts if it has a row and, unless values.density is NULL, a
   positive density. */
LK_API lk_status lk_find_occupancy(const lk_grid *grid, void *workspace, lk_target target);

/* Points */

typedef struct {
    lk_items items;
    lk_grid grid;
    /* Item i lies at points[i], or else at the coordinates in `lattice` of voxels[i], or of i. */
    const float *points;
    const int32_t *voxels;
    lk_shape lattice;
    lk_rows samples; /* [items]: results, or incoming gradients. Either may be NULL */
    lk_rows to_grid; /* the backward pass adds to these, and writes to_points. Any may be NULL */
    float *to_points;
} lk_sample_args;

LK_DECLARE_KERNEL(lk_voxel_sample, lk_sample_args);
LK_DECLARE_KERNEL(lk_voxel_sample_density, lk_sample_args); /* faster, if samples.sh is NULL */
LK_DECLARE_KERNEL(lk_voxel_sample_backward, lk_sample_args);

typedef struct {
    lk_items items;
    int side, channels;
    bool equiangular;
    const float *faces;      /* [6, side, side, channels] */
    const float *directions; /* [items, 3] */
    float *out;              /* [items, channels] */
} lk_cubemap_args;

LK_DECLARE_KERNEL(lk_cubemap_sample, lk_cubemap_args);

/* Rays and images */

/* What rays saw, or the gradients of that. */
typedef struct {
    float *color; /* [rays, 3] */
    float *depth, *alpha;
    float *sparsity; /* the sum of log(1 + 2 sigma^2) over a ray's samples; may be NULL */
} lk_results;

typedef struct {
    lk_grid grid;
    lk_march march;
    lk_view view;
    lk_results out; /* lk_voxel_frame's */
    float *weights; /* lk_voxel_weights': a volume that it raises */
} lk_frame_args;

LK_API lk_status lk_render_frame(const lk_frame_args *args, lk_target target);
LK_DECLARE_KERNEL(lk_voxel_frame, lk_frame_args); /* without the grid's background */
LK_DECLARE_KERNEL(lk_voxel_weights, lk_frame_args);

typedef struct {
    lk_grid grid;
    lk_march march;
    int count;
    const float *origins, *directions; /* [count, 3] */
    lk_results results;                /* the backward pass reads them */

    /* The backward pass alone. Any pointer may be NULL. */
    lk_results from;
    const float *target;               /* [count, 3]: adds the mean squared error against it */
    float beta, sparsity;              /* weights of those losses */
    lk_rows to_grid;                   /* added to */
    float *to_background;              /* likewise */
    uint8_t *touched;                  /* [rows]: set, never cleared */
    float *to_origins, *to_directions; /* both or neither */
    bool in_order;                     /* as in lk_items */
} lk_rays_args;

LK_API lk_status lk_render_rays(const lk_rays_args *args, lk_target target);
LK_API lk_status lk_render_rays_backward(const lk_rays_args *args, lk_target target);

/* Their stages: the grid's part, and then the background's, which adds to it. */

LK_DECLARE_KERNEL(lk_voxel_rays, lk_rays_args);
LK_DECLARE_KERNEL(lk_voxel_rays_backward, lk_rays_args);

typedef struct {
    lk_items items;
    lk_rays_args rays;
    lk_view view; /* whose pixels are the items, if rays.origins is NULL */
} lk_backdrop_args;

LK_DECLARE_KERNEL(lk_voxel_backdrop, lk_backdrop_args);
LK_DECLARE_KERNEL(lk_voxel_backdrop_backward, lk_backdrop_args);

/* Backgrounds */

typedef struct {
    lk_items items;
    lk_background background;
    const void *cells; /* [items]: offsets into [2 side, side, layers]; others are ignored */
    bool wide_cells;   /* int64 rather than int32 */
    float color_weight, density_weight;
    float *to_data; /* added to */
} lk_background_variation_args;

LK_DECLARE_KERNEL(lk_background_variation, lk_background_variation_args);

typedef struct {
    lk_items items;
    lk_background background;
    int side;              /* item i is a texel of a background of this side: */
    const int32_t *texels; /* texels[i], or else i */
    float *data;           /* [items, layers, 4], or NULL */
    float *peaks;          /* [items]: the largest density of any layer, or NULL */
    int32_t *links;        /* [2 side, side], or NULL: item i's texel gets i, or -1 with no data */
} lk_background_sample_args;

LK_DECLARE_KERNEL(lk_background_sample, lk_background_sample_args);

/* Updates */

typedef struct {
    lk_items items;
    lk_grid grid;
    const void *cells;               /* [items]: offsets into the volume; others are ignored */
    bool wide_cells;                 /* int64 rather than int32 */
    float density_weight, sh_weight; /* lambda */
    lk_rows to_grid;                 /* added to; either may be NULL */
    uint8_t *touched;                /* may be NULL */
} lk_variation_args;

LK_DECLARE_KERNEL(lk_voxel_variation, lk_variation_args);

typedef struct {
    lk_items items; /* rows */
    int width;
    float *values, *moments, *gradient; /* [rows, width] */
    const uint8_t *touched;
    float rate, decay, epsilon;
} lk_rmsprop_args;

LK_DECLARE_KERNEL(lk_voxel_rmsprop, lk_rmsprop_args);

/* Numbering the voxels that resampling keeps. Each kernel uses the fields that name it. */

enum { LK_RUN_VOXELS = 128 };

typedef struct {
    lk_items items; /* voxels; for count and number, runs of LK_RUN_VOXELS */
    int volume, rows;
    const float *scores; /* select: mask = scores >= threshold */
    float threshold;
    uint8_t *mask;
    int32_t *runs;   /* count writes each run's set voxels; number reads each run's first row */
    int32_t *links;  /* number writes them, with -1 where the mask is clear */
    int32_t *voxels; /* list: [rows], the offset of the voxel that links to each */
    int32_t *stray;  /* check: receives one of the links that are `rows` or more, plus one */
} lk_numbering_args;

LK_DECLARE_KERNEL(lk_voxel_select, lk_numbering_args);
LK_DECLARE_KERNEL(lk_voxel_count, lk_numbering_args);
LK_DECLARE_KERNEL(lk_voxel_number, lk_numbering_args);
LK_DECLARE_KERNEL(lk_voxel_list, lk_numbering_args);
LK_DECLARE_KERNEL(lk_voxel_check, lk_numbering_args);

#endif
