/* The GPU's build of the backward pass, bound by its 64 atomic additions a position.
   Contraction is off, so that it reads where the forward pass did. */
#include "upscaler/backward.h"
