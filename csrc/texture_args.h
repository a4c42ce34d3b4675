/* What the bindings of kernels/textures share. Each takes (tensors, stream, scalars...);
   _native.pyi lists them. */
#ifndef LK_TEXTURE_ARGS_H
#define LK_TEXTURE_ARGS_H

#include "call.h"

#include "textures/textures.h"

#define IMAGE_DIMS {LK_NAMED("H"), LK_NAMED("W"), LK_NAMED("C")}
#define RANGES_DIMS {LK_NAMED("C"), LK_FIXED(4)}
#define ORIGIN "the texture"

/* A converter for "O&", from a Layout's `native` to the channels and chain of an lk_texture. */
int lk_parse_texture(PyObject *object, void *texture);

/* Names the sizes of an image for the argument table. */
void lk_name_image(lk_call *call, int width, int height, int channels);

#endif
