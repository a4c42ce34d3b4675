/* The GPU's build of the motion kernels: a thread a pixel, which moves 6 to 16 bytes. */
#include "upscaler/motion_items.h"
