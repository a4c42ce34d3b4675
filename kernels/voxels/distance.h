/* The exact chessboard distance transform, in time linear in the voxels.

   Along z the distance f is to the nearest occupied voxel of the line. Along y and then x it
   becomes min over j of max(|i - j|, f(j)), which is a forward sweep over j <= i followed by the
   same sweep backward over its result.

   In a sweep, let d be the result at i - 1. Every earlier j with f(j) < d is by now more than d
   away, so the result stays at d only if the last j with f(j) == d is within d; otherwise it
   becomes d + 1. One table of last positions, indexed by value, answers that. */
#ifndef LK_VOXELS_DISTANCE_H
#define LK_VOXELS_DISTANCE_H

#include "voxels/math.h"

/* Stands for infinity: it is also the answer if nothing is occupied. */
LK_INLINE int lk_longest_side(lk_shape shape) {
    return lk_max(shape.side[0], lk_max(shape.side[1], shape.side[2]));
}

/* The lines along an axis, for a sweep. */
typedef struct {
    int count, length;
    int stride; /* between a line's voxels; as many consecutive lines start side by side */
} lk_lines;

LK_INLINE lk_lines lk_lines_along(lk_shape shape, int axis) {
    const lk_lines lines = {lk_volume(shape) / shape.side[axis], shape.side[axis],
                            axis == 0 ? shape.side[1] * shape.side[2] : shape.side[2]};
    return lines;
}

LK_INLINE int lk_line_start(lk_lines lines, int line) {
    return line / lines.stride * lines.stride * lines.length + line % lines.stride;
}

/* The result at i, from that at i - 1, or LK_MAX_SIDE at the start. last[value * pitch] is the last
   position of each value below `length`, and starts as bytes of LK_NEVER. Larger values, which
   cannot expire within the line, share one more entry. */
enum { LK_NEVER = 0x80 };

LK_INLINE int lk_sweep(int before, int value, int i, int length, int16_t *last, int pitch) {
    const int bytes = pitch * (int)sizeof *last; /* so that an address takes one instruction */
    const int age = i - *(int16_t *)((char *)last + lk_min(before, length) * bytes);
    *(int16_t *)((char *)last + lk_min(value, length) * bytes) = (int16_t)i;
    return lk_min(lk_min(value, before + 1), lk_max(before, age));
}

#endif
