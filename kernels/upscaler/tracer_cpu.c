/* The CPU's builds of the tracer. */
#include "upscaler/tracer_pixels.h"
