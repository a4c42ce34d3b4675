/* The GPU's build of the tracer. A thread owns a pixel and a warp an 8 x 4 patch, so most reads of
   the scene's tables are one broadcast from L1. Arithmetic bounds it.
   Spills are allowed: ptxas trades a few words a sample for a third resident block. */
#include "upscaler/tracer_pixels.h"
