/* A small ray tracer, which draws the frames that the upscaler learns from and their truth.

   The frame is a square grid of viewports, each with its own scene. Vectors are in that viewport's
   camera space at that frame (x right, y down, z forward). upscaler/scenes/tables.py mirrors the
   enumerations and the structures. */
#ifndef LK_UPSCALER_TRACER_H
#define LK_UPSCALER_TRACER_H

#include "core/camera.h"
#include "core/items.h"

enum {
    /* Of one tile. Its texels are those of all levels, the largest first. */
    LK_ATLAS_SIDE = 256,
    LK_ATLAS_LEVELS = 9,
    LK_ATLAS_TEXELS = (4 * LK_ATLAS_SIDE * LK_ATLAS_SIDE - 1) / 3,
    /* Consecutive items cover such a patch, so that a warp meets few objects. */
    LK_PATCH_WIDTH = 8,
    LK_PATCH_HEIGHT = 4,
    LK_PATCH_PIXELS = LK_PATCH_WIDTH * LK_PATCH_HEIGHT,
    LK_TABLE_ALIGNMENT = 16,
};

/* A scene's objects start with these two, which cast no shadows. Other solids follow, then
   sprites, which write no depth or motion. */
enum { LK_SKY_OBJECT, LK_GROUND_OBJECT, LK_FIRST_PROP };

/* In its own space each spans [-1, 1]. Those from the plane on are flat, and lie in z = 0. */
enum {
    LK_SHAPE_SKY,
    LK_SHAPE_ELLIPSOID,
    LK_SHAPE_BOX,
    LK_SHAPE_CYLINDER, /* along y */
    LK_SHAPE_OCTAHEDRON,
    LK_SHAPE_PLANE,
    LK_SHAPE_QUAD,
    LK_SHAPE_DISC,
    LK_SHAPE_TRIANGLE,
};

enum {
    LK_PATTERN_NONE,
    LK_PATTERN_STRIPES,
    LK_PATTERN_CHECKERS,
    LK_PATTERN_GRID,
    LK_PATTERN_BRICKS,
    LK_PATTERN_RINGS,
    LK_PATTERN_SPOKES,
    LK_PATTERN_DOTS,
    LK_PATTERN_CELLS,
    LK_PATTERN_BLOBS,
    LK_PATTERN_CONTOURS,
    LK_PATTERN_GLYPHS,
    LK_PATTERN_ARCS,
};

enum { LK_FILTER_NONE, LK_FILTER_NEAREST, LK_FILTER_BILINEAR, LK_FILTER_TRILINEAR };

#define LK_TABLE_ROW __attribute__((aligned(LK_TABLE_ALIGNMENT)))

/* Ink on paper, in cells of side 1. */
typedef struct LK_TABLE_ROW {
    int32_t kind;
    uint32_t seed;
    float width;         /* ink reaches this far from the pattern's lines or points */
    float sharpness;     /* the inverse of the width of the ink's edge */
    float mapping[2][3]; /* from surface coordinates to cells */
    float ripple;        /* how far rows wave from side to side */
    float ripple_rate;   /* waves a cell */
} lk_scene_pattern;

/* What an object keeps from frame to frame. Colours are linear. */
typedef struct LK_TABLE_ROW {
    int32_t shape;
    lk_vec3 extent; /* scales the object's space to surface coordinates */
    lk_scene_pattern pattern;
    lk_scene_pattern cutout;  /* a flat shape exists only under this one's ink, if it has a kind */
    lk_vec3 paper, tint, ink; /* each cell's paper lies at random between `paper` and `tint` */
    lk_vec3 emission;         /* of the ink */
    int32_t filter, tile;
    float tile_mapping[2][3]; /* from surface coordinates to texels */
    lk_vec3 tile_gain;        /* the colour is multiplied by tile_floor + tile_gain * texel */
    float tile_floor;
    int32_t lit;
    float specular, shininess, mirror;
    float bump, bump_rate;
    float opacity, feather; /* of sprites; feather 1 fades to nothing at the rim */
} lk_scene_object;

/* One object in one frame. */
typedef struct LK_TABLE_ROW {
    lk_vec3 center;
    float radius;        /* of a bounding sphere */
    lk_vec3 to_local[3]; /* rows; they apply to offsets from the centre */
    float scroll[2];     /* added to the surface coordinates of the paint, not of the cut-out */
    float glow;          /* multiplies the emission, and a sprite's opacity */
    /* A frame ago, the point p was seen where p + change * (p, 1) would be now. */
    float change[3][4];
} lk_scene_pose;

/* One scene's camera and lights in one frame. */
typedef struct LK_TABLE_ROW {
    int32_t solids, objects; /* where the sprites start and end */
    float focal;             /* in render pixels */
    float sky_depth;
    lk_vec3 to_sun, sun, up, ambient;
    lk_vec3 to_caster; /* the direction of shadow rays; zero for none */
    float penumbra;    /* how far that direction is scattered */
    lk_vec3 lamp_center, lamp;
    float lamp_falloff; /* the inverse of its reach, squared */
    float noise;        /* the relative amplitude of the noise in single samples, at most 1 */
    lk_vec3 haze;
    float haze_density;
    int32_t mirrored_tile; /* the surroundings that mirrors show */
    float shoulder;        /* of the tone curve: 0 clips, 1 is Reinhard's */
    float unused[2];
} lk_scene_stage;

typedef struct {
    lk_items items; /* lk_traced_items of the planes that the kernel fills */
    int render_size[2], output_size[2];
    int views;    /* along each axis */
    int capacity; /* rows of `objects` a scene; at least 1 */
    int tiles;    /* at least 1 */
    int samples;
    bool ldr;
    uint32_t seed;
    const lk_scene_stage *stages;   /* [frames][views * views] */
    const lk_scene_object *objects; /* [views * views][capacity] */
    const lk_scene_pose *poses;     /* [frames][views * views][capacity] */
    const uint32_t *atlas;    /* [tiles][LK_ATLAS_TEXELS]: RGBX bytes, square roots of light */
    const float *jitter;      /* [frames][2] */
    uint16_t *color, *motion; /* float16 [frames][height][width][3], and [2] */
    float *depth;
    uint16_t *truth; /* float16 [frames][output height][output width][3] */
} lk_trace_args;

LK_INLINE int64_t lk_traced_items(int64_t frames, const int size[2]) {
    return frames * lk_ceil_div(size[0], LK_PATCH_WIDTH) * lk_ceil_div(size[1], LK_PATCH_HEIGHT) *
           LK_PATCH_PIXELS;
}

LK_DECLARE_KERNEL(lk_trace_inputs, lk_trace_args);
LK_DECLARE_KERNEL(lk_trace_truth, lk_trace_args);

#endif
