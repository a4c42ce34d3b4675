/* The tracer's patterns and image textures, as functions of surface coordinates. */
#ifndef LK_UPSCALER_TRACER_PAINT_H
#define LK_UPSCALER_TRACER_PAINT_H

#include "core/random.h"
#include "upscaler/tracer.h"

typedef struct {
    float u, v;
} lk_uv;

/* A square of the unit grid, and a place within it. */
typedef struct {
    int32_t column, row;
    float u, v;
} lk_grid_place;

typedef struct {
    float distance; /* from the pattern's lines or points, in cells */
    uint32_t cell;  /* random bits that one cell shares */
} lk_mark;

LK_INLINE lk_uv lk_uv_at(float u, float v) {
    const lk_uv at = {u, v};
    return at;
}

LK_INLINE lk_vec3 lk_scaled(float scale, lk_vec3 a) {
    return lk_vec(scale * a.x, scale * a.y, scale * a.z);
}

LK_INLINE lk_vec3 lk_product(lk_vec3 a, lk_vec3 b) {
    return lk_vec(a.x * b.x, a.y * b.y, a.z * b.z);
}

LK_INLINE lk_vec3 lk_between(lk_vec3 a, lk_vec3 b, float share) {
    return lk_add_scaled(a, share, lk_add_scaled(b, -1.0f, a));
}

LK_INLINE float lk_smaller(float a, float b) {
    return -lk_larger(-a, -b);
}

LK_INLINE float lk_radius(float u, float v) {
    return lk_sqrt(u * u + v * v);
}

/* atan2(y, x), within 0.004. */
LK_INLINE float lk_rough_angle(float y, float x) {
    const float across = fabsf(y), along = fabsf(x);
    const float slope = lk_smaller(across, along) * lk_inverse(lk_larger(across, along) + 1e-20f);
    const float octant = slope * (0.7853982f + 0.273f * (1.0f - slope));
    const float quadrant = across > along ? 1.5707963f - octant : octant;
    return copysignf(x < 0.0f ? 3.1415927f - quadrant : quadrant, y);
}

LK_INLINE lk_uv lk_map_uv(const float mapping[2][3], lk_uv at) {
    return lk_uv_at(mapping[0][0] * at.u + mapping[0][1] * at.v + mapping[0][2],
                    mapping[1][0] * at.u + mapping[1][1] * at.v + mapping[1][2]);
}

LK_INLINE lk_grid_place lk_place_in_grid(float u, float v) {
    const float limit = 4e6f; /* of lk_floor */
    lk_grid_place place;
    place.column = lk_floor(lk_clamp(u, -limit, limit), &place.u);
    place.row = lk_floor(lk_clamp(v, -limit, limit), &place.v);
    return place;
}

LK_INLINE uint32_t lk_cell_bits(uint32_t seed, int32_t column, int32_t row) {
    return lk_mix(seed + (uint32_t)column * 0x9e3779b1u + (uint32_t)row * 0x7feb352du);
}

/* The three low bytes, each in [0, 1). Filling a mantissa spares a GPU its slow conversions. */
LK_INLINE lk_vec3 lk_byte_fractions(uint32_t bits) {
    const uint32_t one = 0x3f800000u, byte = 0x007f8000u;
    return lk_vec(lk_bits_float(one | (bits << 15 & byte)) - 1.0f,
                  lk_bits_float(one | (bits << 7 & byte)) - 1.0f,
                  lk_bits_float(one | (bits >> 1 & byte)) - 1.0f);
}

LK_INLINE lk_vec3 lk_cell_fractions(uint32_t seed, int32_t column, int32_t row) {
    return lk_byte_fractions(lk_cell_bits(seed, column, row));
}

/* Three smooth noises in [0, 1). */
LK_INLINE lk_vec3 lk_value_noise(uint32_t seed, float u, float v) {
    const lk_grid_place p = lk_place_in_grid(u, v);
    const float right = p.u * p.u * (3.0f - 2.0f * p.u), down = p.v * p.v * (3.0f - 2.0f * p.v);
    return lk_between(lk_between(lk_cell_fractions(seed, p.column, p.row),
                                 lk_cell_fractions(seed, p.column + 1, p.row), right),
                      lk_between(lk_cell_fractions(seed, p.column, p.row + 1),
                                 lk_cell_fractions(seed, p.column + 1, p.row + 1), right),
                      down);
}

/* The borders of a Voronoi diagram. Its sites stay near enough to the grid's corners that the four
   around a place include the nearest. */
LK_INLINE lk_mark lk_voronoi_mark(uint32_t seed, lk_grid_place p) {
    float nearest = 9.0f, second = 9.0f;
    uint32_t cell = 0;
    LK_UNROLL
    for (int corner = 0; corner < 4; corner++) {
        const int right = corner & 1, down = corner >> 1;
        const uint32_t bits = lk_cell_bits(seed, p.column + right, p.row + down);
        const lk_vec3 site = lk_byte_fractions(bits);
        const float distance = lk_radius((float)right + 0.6f * site.y - 0.3f - p.u,
                                         (float)down + 0.6f * site.z - 0.3f - p.v);
        second = lk_smaller(second, lk_larger(nearest, distance));
        cell = distance < nearest ? bits : cell;
        nearest = lk_smaller(nearest, distance);
    }
    const lk_mark mark = {0.5f * (second - nearest), cell};
    return mark;
}

/* From a stroke between two of 3 x 3 points, chosen by four base-3 digits of `digits`. */
LK_INLINE float lk_stroke_distance(uint32_t digits, float u, float v, float half_height) {
    const float u0 = (float)(digits % 3) - 1.0f, u1 = (float)(digits / 3 % 3) - 1.0f;
    const float v0 = (float)(digits / 9 % 3) - 1.0f, v1 = (float)(digits / 27 % 3) - 1.0f;
    const float run = 0.3f * (u1 - u0), rise = half_height * (v1 - v0);
    const float du = u - 0.3f * u0, dv = v - half_height * v0;
    const float along =
        lk_clamp((du * run + dv * rise) * lk_inverse(run * run + rise * rise + 1e-9f), 0.0f, 1.0f);
    return lk_radius(du - along * run, dv - along * rise);
}

/* Rows of made-up letters, one cell wide and two tall, of a stem, a bar, a bowl and a stroke. */
LK_INLINE lk_mark lk_glyph_mark(uint32_t seed, lk_uv at) {
    const lk_grid_place p = lk_place_in_grid(at.u, 0.5f * at.v);
    const uint32_t bits = lk_cell_bits(seed, p.column, p.row);
    const bool tall = bits & 1u;
    const float half_height = tall ? 0.62f : 0.4f; /* both stand on one baseline */
    const float u = p.u - 0.5f, v = 2.0f * p.v - 1.62f + half_height;
    const float stem = lk_larger(fabsf(u + (bits & 2u ? 0.3f : -0.3f)), fabsf(v) - half_height);
    const float level = bits & 4u ? 0.0f : bits & 8u ? half_height : -half_height;
    const float bar = lk_larger(fabsf(v - level), fabsf(u) - 0.3f);
    const float straight = lk_larger(fabsf(v - half_height + 0.4f) - 0.1f, 0.0f);
    const float bowl = lk_larger(fabsf(lk_radius(u, straight) - 0.3f), bits & 16u ? u - 0.15f : 0);
    float distance = bits & 32u ? bowl : lk_stroke_distance(bits >> 16, u, v, half_height);
    distance = bits & 192u ? lk_smaller(distance, stem) : distance;
    distance = bits & 256u ? lk_smaller(distance, bar) : distance;
    const bool space = (bits >> 9 & 7u) == 0;
    const lk_mark mark = {space ? 1.0f : distance, lk_cell_bits(seed, 0, p.row)};
    return mark;
}

LK_INLINE lk_mark lk_pattern_mark(int32_t kind, uint32_t seed, lk_uv at) {
    /* These three are stripes or a grid in other coordinates. */
    float stripe_scale = 1.0f;
    if (kind == LK_PATTERN_RINGS) {
        at.v = lk_radius(at.u, at.v);
    } else if (kind == LK_PATTERN_SPOKES) {
        const float spokes_per_radian = (float)(6 + (seed & 31u)) * 0.15915494f;
        const bool wedges = seed & 32u;
        stripe_scale = wedges ? 1.0f : lk_radius(at.u, at.v) * lk_inverse(spokes_per_radian);
        at.v = lk_rough_angle(at.v, at.u) * spokes_per_radian;
    } else if (kind == LK_PATTERN_BRICKS) {
        at.u = 0.5f * (at.u + (float)(lk_place_in_grid(0.0f, at.v).row & 1));
    }
    const lk_grid_place p = lk_place_in_grid(at.u, at.v);
    const float to_side = 0.5f - fabsf(p.u - 0.5f), to_top = 0.5f - fabsf(p.v - 0.5f);
    lk_mark mark = {1e3f, lk_cell_bits(seed, p.column, p.row)};
    if (kind == LK_PATTERN_STRIPES || kind == LK_PATTERN_RINGS || kind == LK_PATTERN_SPOKES) {
        mark.distance = to_top * stripe_scale;
        mark.cell = lk_cell_bits(seed, 0, p.row);
    } else if (kind == LK_PATTERN_CHECKERS) { /* the edges are at a distance of 1 */
        const float to_edge = lk_smaller(to_side, to_top);
        mark.distance = 1.0f + ((p.column ^ p.row) & 1 ? to_edge : -to_edge);
    } else if (kind == LK_PATTERN_GRID || kind == LK_PATTERN_BRICKS) {
        mark.distance = lk_smaller(kind == LK_PATTERN_GRID ? to_side : 2.0f * to_side, to_top);
    } else if (kind == LK_PATTERN_DOTS) {
        const lk_vec3 dot = seed & 1u ? lk_byte_fractions(mark.cell) : lk_vec(0.0f, 0.5f, 0.5f);
        mark.distance =
            (1.0f + dot.x) * lk_radius(p.u - 0.3f - 0.4f * dot.y, p.v - 0.3f - 0.4f * dot.z);
    } else if (kind == LK_PATTERN_CELLS) {
        mark = lk_voronoi_mark(seed, p);
    } else if (kind == LK_PATTERN_BLOBS || kind == LK_PATTERN_CONTOURS) {
        const float coarse = lk_value_noise(seed, at.u, at.v).x;
        const float fine = lk_value_noise(~seed, 2.1f * at.u + at.v, 2.1f * at.v - at.u).x;
        const float height = coarse + (seed & 1u ? 0.4f : 0.1f) * (fine - 0.5f);
        mark.distance = kind == LK_PATTERN_BLOBS ? height : fabsf(height - 0.5f);
        mark.cell = height > 0.5f ? 255u : 0u;
    } else if (kind == LK_PATTERN_GLYPHS) {
        mark = lk_glyph_mark(seed, at);
    } else if (kind == LK_PATTERN_ARCS) { /* Truchet's tiles */
        const float u = mark.cell & 256u ? p.u : 1.0f - p.u;
        mark.distance = lk_smaller(fabsf(lk_radius(u, p.v) - 0.5f),
                                   fabsf(lk_radius(1.0f - u, 1.0f - p.v) - 0.5f));
    }
    return mark;
}

/* How much ink covers a place, and where its cell's paper lies between the two colours. */
LK_INLINE float lk_pattern_ink(const lk_scene_pattern *pattern, lk_uv surface, float *shade) {
    lk_uv at = lk_map_uv(pattern->mapping, surface);
    const float phase = 2.0f * lk_place_in_grid(at.u * pattern->ripple_rate, 0.0f).u - 1.0f;
    at.v += pattern->ripple * 4.0f * phase * (1.0f - fabsf(phase));
    const lk_mark mark = lk_pattern_mark(pattern->kind, pattern->seed, at);
    *shade = lk_byte_fractions(mark.cell).x;
    return lk_clamp(0.5f + (pattern->width - mark.distance) * pattern->sharpness, 0.0f, 1.0f);
}

LK_INLINE const uint32_t *lk_atlas_tile(const lk_trace_args *args, int32_t tile) {
    return args->atlas + (int64_t)lk_min(lk_max(tile, 0), args->tiles - 1) * LK_ATLAS_TEXELS;
}

LK_INLINE lk_vec3 lk_tile_texel(const uint32_t *level, int side, int32_t column, int32_t row) {
    const lk_vec3 root =
        lk_byte_fractions(level[(row & (side - 1)) * side + (column & (side - 1))]);
    return lk_product(root, root);
}

/* `at` is in texels of level 0. Tiles repeat. */
LK_INLINE lk_vec3 lk_tile_bilinear(const uint32_t *tile, int level, lk_uv at) {
    const int side = LK_ATLAS_SIDE >> level;
    const uint32_t *texels = tile + (LK_ATLAS_SIDE * LK_ATLAS_SIDE - side * side) / 3 * 4;
    const float scale = (float)side * (1.0f / LK_ATLAS_SIDE);
    const lk_grid_place p = lk_place_in_grid(at.u * scale - 0.5f, at.v * scale - 0.5f);
    return lk_between(lk_between(lk_tile_texel(texels, side, p.column, p.row),
                                 lk_tile_texel(texels, side, p.column + 1, p.row), p.u),
                      lk_between(lk_tile_texel(texels, side, p.column, p.row + 1),
                                 lk_tile_texel(texels, side, p.column + 1, p.row + 1), p.u),
                      p.v);
}

/* `footprint` is the area of an output pixel, in surface coordinates. */
LK_INLINE lk_vec3 lk_object_texel(const lk_trace_args *args, const lk_scene_object *object,
                                  lk_uv surface, float footprint) {
    const uint32_t *tile = lk_atlas_tile(args, object->tile);
    const float (*mapping)[3] = object->tile_mapping;
    const lk_uv at = lk_map_uv(mapping, surface);
    if (object->filter == LK_FILTER_NEAREST) {
        const lk_grid_place p = lk_place_in_grid(at.u, at.v);
        return lk_tile_texel(tile, LK_ATLAS_SIDE, p.column, p.row);
    }
    const float density = fabsf(mapping[0][0] * mapping[1][1] - mapping[0][1] * mapping[1][0]);
    const float texels = object->filter == LK_FILTER_TRILINEAR ? density * footprint : 1.0f;
    const float lod = 0.5f * lk_log2(lk_larger(texels, 1.0f));
    float share;
    const int level = lk_floor(lk_clamp(lod, 0.0f, LK_ATLAS_LEVELS - 1.001f), &share);
    const lk_vec3 finer = lk_tile_bilinear(tile, level, at);
    return share > 0.0f ? lk_between(finer, lk_tile_bilinear(tile, level + 1, at), share) : finer;
}

#endif
