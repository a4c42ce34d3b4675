/* The CPU's builds of the item kernels. */
#include "voxels/item_kernels.h"
