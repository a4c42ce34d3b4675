/* The CPU's builds of the backward pass. */
#include "upscaler/backward.h"
