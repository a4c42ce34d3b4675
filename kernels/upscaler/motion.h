/* Motion as the upscaler takes it: from a pixel's sample to where it was a frame ago, in render
   pixels. An item is a pixel, which reads only its own inputs. */
#ifndef LK_UPSCALER_MOTION_H
#define LK_UPSCALER_MOTION_H

#include "core/image.h"
#include "core/items.h"

typedef enum { LK_DEPTH_Z, LK_DEPTH_DISTANCE, LK_DEPTH_BUFFER } lk_depth_kind;

/* A sample at (x, y) is the point v = (x, y, 1, q), where q is 1 / z under a perspective camera and
   z under an orthographic one. The previous camera saw it at (x + X·v, y + Y·v) / (1 + W·v), and
   Z·v has the sign of its depth there. Leaving out the identity keeps small motions precise. */
typedef struct {
    float x[4], y[4], w[4], z[4];
} lk_reprojection;

typedef struct {
    lk_items items;
    int width, height;
    lk_image depth, alpha, out; /* depth is premultiplied by alpha, if that is present */
    lk_reprojection previous;
    float fx, fy, cx, cy, jitter_x, jitter_y;
    bool orthographic;
    lk_depth_kind kind;
    float least, most;                /* a depth that is not strictly between them is the sky */
    float origin, q_at_origin, slope; /* q is linear in the value of a depth buffer */
} lk_motion_from_depth_args;

typedef struct {
    lk_items items;
    int width;
    lk_image motion, out;
    float scale_x, scale_y, offset_x, offset_y;
} lk_convert_motion_args;

LK_DECLARE_KERNEL(lk_motion_from_depth, lk_motion_from_depth_args);
LK_DECLARE_KERNEL(lk_convert_motion, lk_convert_motion_args);

#endif
