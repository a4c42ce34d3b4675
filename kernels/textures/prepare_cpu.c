/* The CPU's builds of prepare.h. */
#include "textures/prepare.h"
