/* The GPU's build of the item kernels. Their own headers say what an item is.
   Spills are allowed: for sm_89 and sm_120, ptxas spills a few words of the samples' backward pass
   to fit more blocks. It spills none for sm_80 or sm_90. */
#include "voxels/item_kernels.h"
