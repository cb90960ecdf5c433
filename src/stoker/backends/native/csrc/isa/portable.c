/* Any little-endian CPU. */
#include "kernels.h"

#define KERNEL_TABLE portable_kernels
#define KERNEL_NAME "portable"
#include "../simd/portable.h"
#include "table.h"
