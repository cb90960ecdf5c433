/* NEON with the dot product extension: Graviton 2, Apple silicon and later. */
#include "kernels.h"

#if defined(HAVE_ARM_KERNELS)
#include <arm_neon.h>

#if defined(__clang__)
BEGIN_TARGET("dotprod")
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
#define KERNEL_TABLE arm_dot_kernels
#define KERNEL_NAME "arm-dot"
#include "../simd/neon.h"
#include "table.h"
END_TARGET
#endif
