/* Vectors, and the pinhole or orthographic camera: OpenCV axes, pixel centres at +0.5. */
#ifndef LK_CORE_CAMERA_H
#define LK_CORE_CAMERA_H

#include "core/scalar.h"

typedef struct {
    float x, y, z;
} lk_vec3;

typedef struct {
    float pose[3][4]; /* camera to world; its columns are right, down, forward and the eye */
    float fx, fy, cx, cy;
} lk_camera;

enum { LK_POSE_FLOATS = 12, LK_CAMERA_FLOATS = 16 };

LK_INLINE lk_vec3 lk_vec(float x, float y, float z) {
    const lk_vec3 vector = {x, y, z};
    return vector;
}

LK_INLINE float lk_dot(lk_vec3 a, lk_vec3 b) {
    return lk_fma(a.x, b.x, lk_fma(a.y, b.y, a.z * b.z));
}

/* a + scale * b */
LK_INLINE lk_vec3 lk_add_scaled(lk_vec3 a, float scale, lk_vec3 b) {
    return lk_vec(lk_fma(scale, b.x, a.x), lk_fma(scale, b.y, a.y), lk_fma(scale, b.z, a.z));
}

LK_INLINE lk_vec3 lk_pose_column(const lk_camera *camera, int column) {
    return lk_vec(camera->pose[0][column], camera->pose[1][column], camera->pose[2][column]);
}

LK_INLINE lk_vec3 lk_from_eye(const lk_camera *camera, lk_vec3 point) {
    return lk_add_scaled(point, -1.0f, lk_pose_column(camera, 3));
}

LK_INLINE lk_vec3 lk_rotate_to_camera(const lk_camera *camera, lk_vec3 vector) {
    return lk_vec(lk_dot(vector, lk_pose_column(camera, 0)),
                  lk_dot(vector, lk_pose_column(camera, 1)),
                  lk_dot(vector, lk_pose_column(camera, 2)));
}

LK_INLINE lk_vec3 lk_rotate_to_world(const lk_camera *camera, lk_vec3 vector) {
    lk_vec3 sum = lk_add_scaled(lk_vec(0, 0, 0), vector.x, lk_pose_column(camera, 0));
    sum = lk_add_scaled(sum, vector.y, lk_pose_column(camera, 1));
    return lk_add_scaled(sum, vector.z, lk_pose_column(camera, 2));
}

#endif
