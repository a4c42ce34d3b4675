/* Positions in a grid, trilinear weights and spherical harmonics. */
#ifndef LK_VOXELS_MATH_H
#define LK_VOXELS_MATH_H

#include "voxels/voxels.h"

LK_INLINE int lk_offset(lk_shape shape, int x, int y, int z) {
    return (x * shape.side[1] + y) * shape.side[2] + z;
}

LK_INLINE void lk_coordinates(lk_shape shape, int offset, int voxel[3]) {
    const unsigned line = (unsigned)offset / (unsigned)shape.side[2];
    voxel[0] = (int)(line / (unsigned)shape.side[1]);
    voxel[1] = (int)line - voxel[0] * shape.side[1];
    voxel[2] = offset - (int)line * shape.side[2];
}

/* The shape of blocks with a side of 2^level. */
LK_INLINE lk_shape lk_coarser(lk_shape shape, int level) {
    for (int a = 0; a < 3; a++) {
        shape.side[a] = ((shape.side[a] - 1) >> level) + 1;
    }
    return shape;
}

/* A voxel's row, or -1. */
LK_INLINE int lk_row_at(const lk_grid *grid, int offset) {
    const int32_t link = grid->links[offset];
    return (uint32_t)link < (uint32_t)grid->rows ? link : -1;
}

/* Columns count a row's harmonics and then, as column `width`, its density. */
LK_INLINE float *lk_column(lk_rows rows, int width, int row, int column) {
    return column == width ? rows.density + row : rows.sh + (int64_t)row * width + column;
}

/* The columns that `rows` holds are [begin, end). */
LK_INLINE int lk_begin_column(lk_rows rows, int width) {
    return rows.sh ? 0 : width;
}

LK_INLINE int lk_end_column(lk_rows rows, int width) {
    return rows.density ? width + 1 : width;
}

LK_INLINE float lk_to_grid(const lk_grid *grid, int axis, float world) {
    return lk_fma(world - grid->center[axis], grid->scale[axis],
                  0.5f * (float)(grid->shape.side[axis] - 1));
}

/* The eight voxels around a position. Corners are numbered by the parity of their coordinates, x
   in bit 2, so a voxel keeps its number in every cell that it belongs to. What a ray has worked
   out for a corner therefore holds until that corner's voxel changes. */
typedef struct {
    float position[3]; /* before clamping */
    int low[3];
    float odd[3]; /* the weight of the odd coordinate */
} lk_cell;

LK_INLINE lk_cell lk_cell_at(lk_shape shape, const float position[3]) {
    lk_cell cell;
    for (int a = 0; a < 3; a++) {
        const float inside = lk_clamp(position[a], 0.0f, (float)(shape.side[a] - 1));
        cell.position[a] = position[a];
        cell.low[a] = lk_min((int)inside, shape.side[a] - 2);
        const float fraction = inside - (float)cell.low[a];
        cell.odd[a] = cell.low[a] & 1 ? 1.0f - fraction : fraction;
    }
    return cell;
}

LK_INLINE int lk_parity(int corner, int axis) {
    return corner >> (2 - axis) & 1;
}

LK_INLINE int lk_corner_coordinate(const lk_cell *cell, int corner, int axis) {
    return lk_parity(corner, axis) ? cell->low[axis] | 1 : (cell->low[axis] + 1) & ~1;
}

LK_INLINE int lk_corner_offset(lk_shape shape, const lk_cell *cell, int corner) {
    return lk_offset(shape, lk_corner_coordinate(cell, corner, 0),
                     lk_corner_coordinate(cell, corner, 1), lk_corner_coordinate(cell, corner, 2));
}

LK_INLINE float lk_axis_weight(const lk_cell *cell, int corner, int axis) {
    return lk_parity(corner, axis) ? cell->odd[axis] : 1.0f - cell->odd[axis];
}

LK_INLINE float lk_corner_weight(const lk_cell *cell, int corner) {
    return lk_axis_weight(cell, corner, 0) * lk_axis_weight(cell, corner, 1) *
           lk_axis_weight(cell, corner, 2);
}

LK_INLINE float lk_interpolate(const lk_cell *cell, const float values[8]) {
    float sum = 0.0f;
    LK_UNROLL
    for (int corner = 0; corner < 8; corner++) {
        sum = lk_fma(lk_corner_weight(cell, corner), values[corner], sum);
    }
    return sum;
}

/* The derivative of lk_interpolate along an axis; 0 where the position was clamped. */
LK_INLINE float lk_slope(lk_shape shape, const lk_cell *cell, const float values[8], int axis) {
    float sum = 0.0f;
    LK_UNROLL
    for (int corner = 0; corner < 8; corner++) {
        const float across = lk_axis_weight(cell, corner, (axis + 1) % 3) *
                             lk_axis_weight(cell, corner, (axis + 2) % 3);
        sum = lk_fma(lk_parity(corner, axis) ? across : -across, values[corner], sum);
    }
    const float at = cell->position[axis];
    const bool inside = at >= 0.0f && at <= (float)(shape.side[axis] - 1);
    return !inside ? 0.0f : cell->low[axis] & 1 ? -sum : sum;
}

#define LK_SH_0 0.28209479f
#define LK_SH_1 0.48860251f
#define LK_SH_2 1.09254843f
#define LK_SH_ZONAL 0.31539157f

LK_INLINE void lk_harmonics(const float direction[3], float basis[LK_MAX_BASIS]) {
    const float x = direction[0], y = direction[1], z = direction[2];
    basis[0] = LK_SH_0;
    basis[1] = -LK_SH_1 * y;
    basis[2] = LK_SH_1 * z;
    basis[3] = -LK_SH_1 * x;
    basis[4] = LK_SH_2 * x * y;
    basis[5] = -LK_SH_2 * y * z;
    basis[6] = LK_SH_ZONAL * (2.0f * z * z - x * x - y * y);
    basis[7] = -LK_SH_2 * x * z;
    basis[8] = 0.5f * LK_SH_2 * (x * x - y * y);
}

LK_INLINE void lk_harmonics_backward(const float direction[3], const float from[LK_MAX_BASIS],
                                     float to[3]) {
    const float x = direction[0], y = direction[1], z = direction[2];
    const float zonal = 2.0f * LK_SH_ZONAL * from[6];
    to[0] = -LK_SH_1 * from[3] + LK_SH_2 * (y * from[4] - z * from[7] + x * from[8]) - zonal * x;
    to[1] = -LK_SH_1 * from[1] + LK_SH_2 * (x * from[4] - z * from[5] - y * from[8]) - zonal * y;
    to[2] = LK_SH_1 * from[2] - LK_SH_2 * (y * from[5] + x * from[7]) + 2.0f * zonal * z;
}

#ifdef __CUDA_ARCH__
/* A row of 27 floats starts at any multiple of 4 bytes. Reading the aligned vectors that cover it
   and shifting in registers takes a quarter of the load instructions, which bound scattered reads.
   Up to three floats of the next row are read too. */
template <int WIDTH>
__device__ __forceinline__ void lk_load_covering(const float *sh, int row, float out[WIDTH]) {
    constexpr int VECTORS = (WIDTH + 6) / 4;
    const int64_t start = static_cast<int64_t>(row) * WIDTH;
    const int shift = WIDTH % 4 == 0 ? 0 : static_cast<int>(start & 3);
    float loaded[4 * VECTORS];
#pragma unroll
    for (int i = 0; i < VECTORS; i++) {
        float4 vector = {};
        if (4 * i < WIDTH + shift) {
            vector = __ldg(reinterpret_cast<const float4 *>(sh + start - shift) + i);
        }
        memcpy(&loaded[4 * i], &vector, sizeof vector);
    }
#pragma unroll
    for (int i = 0; i <= WIDTH && i + 2 < 4 * VECTORS; i++) {
        loaded[i] = shift & 2 ? loaded[i + 2] : loaded[i];
    }
#pragma unroll
    for (int i = 0; i < WIDTH; i++) {
        out[i] = shift & 1 && i + 1 < 4 * VECTORS ? loaded[i + 1] : loaded[i];
    }
}
#endif

/* A row's colour in one direction, before the offset of 1/2. `count` is grid->basis, which
   a GPU needs as a constant. Colour is linear in the harmonics, so interpolating these equals
   interpolating those. */
LK_INLINE void lk_row_color(const lk_grid *grid, int row, int count,
                            const float basis[LK_MAX_BASIS], float color[3]) {
    const float *sh = grid->values.sh + (int64_t)row * 3 * count;
#ifdef __CUDA_ARCH__
    float loaded[LK_MAX_WIDTH];
    const bool coverable = (uintptr_t)grid->values.sh % 16 == 0 && row < grid->rows - 1;
    if (count == 9 && coverable) {
        lk_load_covering<27>(grid->values.sh, row, loaded);
    } else if (count == 4 && coverable) {
        lk_load_covering<12>(grid->values.sh, row, loaded);
    } else {
        LK_UNROLL
        for (int i = 0; i < 3 * count; i++) {
            loaded[i] = __ldg(sh + i);
        }
    }
    sh = loaded;
#endif
    LK_UNROLL
    for (int c = 0; c < 3; c++) {
        float sum = 0.0f;
        LK_UNROLL
        for (int k = 0; k < count; k++) {
            sum = lk_fma(basis[k], sh[c * count + k], sum);
        }
        color[c] = sum;
    }
}

#endif
