/* The GPU's build of prepare.h. */
#include "textures/prepare.h"
