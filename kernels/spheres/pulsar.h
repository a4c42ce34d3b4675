/* Pulsar's camera vectors as lk_camera, and the gradient's way back. docs/pulsar.md has the layout.
   This runs on the device because a few dozen small array operations would cost more than a frame.
 */
#ifndef LK_SPHERES_PULSAR_H
#define LK_SPHERES_PULSAR_H

#include "core/dispatch.h"
#include "spheres/spheres.h"

enum { LK_BAD_FOCAL = 8, LK_BAD_SENSOR = 16, LK_BAD_CAMERA = 32 }; /* after those of the spheres */

typedef struct {
    int views, length; /* 8, 10, 11 or 13 */
    int width, height;
    bool orthographic, right_handed, rotate_eye, pulsar_gradient;
    const float *vectors;
    int64_t view_stride, entry_stride;

    /* To convert: */
    lk_camera *cameras; /* [views] */
    int32_t *status;    /* [2]: gains LK_BAD_* bits, and receives the largest focal length's bits */
    /* Or to pull back: */
    const float *to_cameras; /* [views, LK_CAMERA_FLOATS] */
    float *to_vectors;       /* [views, length] */
} lk_pulsar_args;

LK_API lk_status lk_pulsar_cameras(const lk_pulsar_args *args, lk_target target);
LK_DECLARE_KERNEL(lk_convert_cameras, lk_pulsar_args);

/* A value, and its derivative by one entry of the vector. */
typedef struct {
    double value, slope;
} lk_dual;

LK_INLINE lk_dual lk_dual_of(double value, double slope) {
    const lk_dual dual = {value, slope};
    return dual;
}

/* a + scale * b */
LK_INLINE lk_dual lk_dual_add(lk_dual a, double scale, lk_dual b) {
    return lk_dual_of(a.value + scale * b.value, a.slope + scale * b.slope);
}

LK_INLINE lk_dual lk_dual_times(lk_dual a, lk_dual b) {
    return lk_dual_of(a.value * b.value, a.value * b.slope + a.slope * b.value);
}

LK_INLINE lk_dual lk_dual_over(lk_dual a, lk_dual b) {
    return lk_dual_of(a.value / b.value, (a.slope - a.value / b.value * b.slope) / b.value);
}

LK_INLINE lk_dual lk_dual_sqrt(lk_dual a) {
    return lk_dual_of(sqrt(a.value), a.slope / (2 * sqrt(a.value)));
}

LK_INLINE lk_dual lk_dual_dot(const lk_dual *a, const lk_dual *b) {
    return lk_dual_add(lk_dual_add(lk_dual_times(a[0], b[0]), 1, lk_dual_times(a[1], b[1])), 1,
                       lk_dual_times(a[2], b[2]));
}

/* Through the quaternion (w, k * axis). The tiny angle keeps k defined at no rotation. */
LK_INLINE void lk_rotation_of_axis(lk_dual rotation[3][3], const lk_dual *axis) {
    const lk_dual angle =
        lk_dual_sqrt(lk_dual_add(lk_dual_dot(axis, axis), 1, lk_dual_of(1e-16, 0)));
    const double sine = sin(angle.value / 2), cosine = cos(angle.value / 2);
    const lk_dual w = lk_dual_of(cosine, -sine * angle.slope / 2);
    const lk_dual k = lk_dual_over(lk_dual_of(sine, cosine * angle.slope / 2), angle);
    for (int i = 0; i < 3; i++) {
        for (int j = 0; j < 3; j++) {
            const lk_dual outer =
                lk_dual_times(lk_dual_times(k, axis[i]), lk_dual_times(k, axis[j]));
            const lk_dual rest =
                lk_dual_times(w, i == j ? w : lk_dual_times(k, axis[(6 - i - j) % 3]));
            rotation[i][j] = lk_dual_add(lk_dual_add(lk_dual_of(i == j ? -1 : 0, 0), 2, outer),
                                         j == (i + 1) % 3 ? -2 : 2, rest);
        }
    }
}

LK_INLINE void lk_rotation_of_rows(lk_dual rotation[3][3], const lk_dual *six) {
    const lk_dual first_length = lk_dual_sqrt(lk_dual_dot(six, six));
    for (int i = 0; i < 3; i++) {
        rotation[0][i] = lk_dual_over(six[i], first_length);
    }
    const lk_dual along = lk_dual_dot(rotation[0], six + 3);
    for (int i = 0; i < 3; i++) {
        rotation[1][i] = lk_dual_add(six[3 + i], -1, lk_dual_times(along, rotation[0][i]));
    }
    const lk_dual second_length = lk_dual_sqrt(lk_dual_dot(rotation[1], rotation[1]));
    for (int i = 0; i < 3; i++) {
        rotation[1][i] = lk_dual_over(rotation[1][i], second_length);
    }
    for (int i = 0; i < 3; i++) {
        const int j = (i + 1) % 3, k = (i + 2) % 3;
        rotation[2][i] = lk_dual_add(lk_dual_times(rotation[0][j], rotation[1][k]), -1,
                                     lk_dual_times(rotation[0][k], rotation[1][j]));
    }
}

typedef struct {
    lk_dual packed[LK_CAMERA_FLOATS];
    lk_dual focal, sensor;
    double offsets[2];
} lk_pulsar_camera;

/* Differentiated by entry `by` of the vector. */
LK_INLINE lk_pulsar_camera lk_read_pulsar_camera(const lk_pulsar_args *args, int view, int by) {
    enum { LONGEST = 13 };
    lk_dual vector[LONGEST], rotation[3][3];
    for (int i = 0; i < LONGEST; i++) {
        vector[i] = lk_dual_of(
            i < args->length ? args->vectors[view * args->view_stride + i * args->entry_stride] : 0,
            i == by);
    }
    const bool six = args->length > 10;
    if (six) {
        lk_rotation_of_rows(rotation, vector + 3);
    } else {
        lk_rotation_of_axis(rotation, vector + 3);
    }
    lk_pulsar_camera camera;
    camera.focal = six ? vector[9] : vector[6];
    camera.sensor = six ? vector[10] : vector[7];
    const lk_dual zero = lk_dual_of(0, 0);
    for (int i = 0; i < 3; i++) {
        camera.packed[4 * i] = rotation[i][0];
        camera.packed[4 * i + 1] = lk_dual_add(zero, -1, rotation[i][1]);
        camera.packed[4 * i + 2] = lk_dual_add(zero, args->right_handed ? -1 : 1, rotation[i][2]);
        camera.packed[4 * i + 3] = args->rotate_eye ? lk_dual_dot(rotation[i], vector) : vector[i];
    }
    const lk_dual focal =
        lk_dual_over(args->orthographic ? lk_dual_of(1, 0) : camera.focal, camera.sensor);
    for (int axis = 0; axis < 2; axis++) {
        camera.offsets[axis] = trunc(six ? vector[11 + axis].value : vector[8 + axis].value);
        camera.packed[12 + axis] = lk_dual_add(zero, args->width, focal);
        camera.packed[14 + axis] =
            lk_dual_of((axis ? args->height : args->width) / 2.0 - camera.offsets[axis], 0);
    }
    return camera;
}

/* Writes one camera. Returns its problems, and leaves the bits of its focal length in `focal`. */
LK_INLINE int lk_convert_camera(const lk_pulsar_args *args, int view, int32_t *focal) {
    const lk_pulsar_camera camera = lk_read_pulsar_camera(args, view, -1);
    bool finite = lk_is_finite((float)camera.sensor.value);
    for (int i = 0; i < LK_CAMERA_FLOATS; i++) {
        ((float *)&args->cameras[view])[i] = (float)camera.packed[i].value;
        finite = finite && lk_is_finite((float)camera.packed[i].value);
    }
    *focal = (int32_t)lk_float_bits(fabsf((float)camera.focal.value));
    return ((args->orthographic ? camera.focal.value == 0 : camera.focal.value > 1e-6)
                ? 0
                : LK_BAD_FOCAL) |
           (camera.sensor.value > 0 ? 0 : LK_BAD_SENSOR) | (finite ? 0 : LK_BAD_CAMERA);
}

/* Writes one entry of one vector's gradient. */
LK_INLINE void lk_pull_back_camera(const lk_pulsar_args *args, int view, int entry) {
    const lk_pulsar_camera camera = lk_read_pulsar_camera(args, view, entry);
    const float *gradient = &args->to_cameras[view * LK_CAMERA_FLOATS];
    double sum = 0;
    for (int i = 0; i < LK_CAMERA_FLOATS; i++) {
        sum += gradient[i] * camera.packed[i].slope;
    }
    /* Pulsar's backward pass takes each ray to lie |offset| pixels further right and down. The
       extra terms are linear in the rays' summed gradient, which those of the intrinsics determine.
     */
    for (int axis = 0; axis < 2; axis++) {
        const double offset =
            args->pulsar_gradient && !args->orthographic ? fabs(camera.offsets[axis]) : 0;
        for (int i = 0; i < 3; i++) {
            const lk_dual *row = &camera.packed[4 * i];
            const double rays = row[2].value * (gradient[12] + gradient[13]) -
                                row[0].value * gradient[14] - row[1].value * gradient[15];
            sum += offset * rays * row[axis].slope;
        }
        sum -= offset * gradient[14 + axis] * camera.sensor.slope / camera.sensor.value;
    }
    args->to_vectors[view * args->length + entry] = (float)sum;
}

#endif
