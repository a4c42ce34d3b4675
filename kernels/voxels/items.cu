/* The GPU's build of the item kernels. Their own headers say what an item is. */
#include "voxels/item_kernels.h"
