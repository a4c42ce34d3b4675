/* Lens distortion, as lightkiln.Distortion. */
#ifndef LK_CORE_LENS_H
#define LK_CORE_LENS_H

#include "core/camera.h"

typedef struct {
    float k1, k2, p1, p2, k3, k4;
    float fisheye; /* 0 or 1 */
} lk_lens;

enum { LK_NEWTON_STEPS = 12 };

LK_INLINE bool lk_bends(const lk_lens *lens) {
    return lens->k1 != 0.0f || lens->k2 != 0.0f || lens->p1 != 0.0f || lens->p2 != 0.0f ||
           lens->k3 != 0.0f || lens->k4 != 0.0f || lens->fisheye != 0.0f;
}

/* The direction, in the camera's axes, of the light that lands at a point of the image, in focal
   lengths from the principal point. It is zero if none does. */
LK_INLINE lk_vec3 lk_through_lens(const lk_lens *lens, float seen_x, float seen_y) {
    float x = seen_x, y = seen_y;
    if (!lk_bends(lens)) {
        return lk_vec(x, y, 1.0f);
    }
    const float k1 = lens->k1, k2 = lens->k2, k3 = lens->k3, k4 = lens->k4;
    const float p1 = lens->p1, p2 = lens->p2;
    bool found = false;
    for (int step = 0; step <= LK_NEWTON_STEPS; step++) {
        const float r2 = x * x + y * y;
        const float radial = 1.0f + r2 * (k1 + r2 * (k2 + r2 * (k3 + r2 * k4)));
        const float growth = 2.0f * (k1 + r2 * (2.0f * k2 + r2 * (3.0f * k3 + r2 * 4.0f * k4)));
        const float miss_x = x * radial + 2.0f * p1 * x * y + p2 * (r2 + 2.0f * x * x) - seen_x;
        const float miss_y = y * radial + 2.0f * p2 * x * y + p1 * (r2 + 2.0f * y * y) - seen_y;
        const float xx = radial + growth * x * x + 2.0f * p1 * y + 6.0f * p2 * x;
        const float yy = radial + growth * y * y + 2.0f * p2 * x + 6.0f * p1 * y;
        const float xy = growth * x * y + 2.0f * p1 * x + 2.0f * p2 * y;
        const float determinant = xx * yy - xy * xy, miss = fabsf(miss_x) + fabsf(miss_y);
        x -= (yy * miss_x - xy * miss_y) / determinant;
        y -= (xx * miss_y - xy * miss_x) / determinant;
        if (miss < 1e-4f) {                          /* the step just taken squares that */
            found = xx > 0.0f && determinant > 0.0f; /* or else the image is folded there */
            break;
        }
    }
    if (!found || lens->fisheye == 0.0f) {
        return found ? lk_vec(x, y, 1.0f) : lk_vec(0.0f, 0.0f, 0.0f);
    }
    const float angle = lk_clamp(sqrtf(x * x + y * y), 1e-6f, 3.14159265f);
#ifdef __CUDA_ARCH__
    float sine, cosine;
    sincospif(angle * 0.31830989f, &sine, &cosine); /* sinf keeps a table on the stack */
#else
    const float sine = sinf(angle), cosine = cosf(angle);
#endif
    return lk_vec(x * sine / angle, y * sine / angle, cosine);
}

#endif
