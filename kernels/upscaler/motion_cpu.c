/* The CPU's builds of the motion kernels. */
#include "upscaler/motion_items.h"
