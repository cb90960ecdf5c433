/* AVX2 with FMA: Haswell, Zen and later. */
#include "kernels.h"

#if defined(HAVE_X86_KERNELS)
#include "x86_intrinsics.h"

BEGIN_TARGET("avx2,fma")
#define KERNEL_TABLE avx2_kernels
#define KERNEL_NAME "avx2"
#include "../simd/x86_256.h"
#include "table.h"
END_TARGET
#endif
