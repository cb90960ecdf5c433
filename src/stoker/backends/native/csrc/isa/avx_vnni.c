/* AVX-VNNI: Alder Lake and later client CPUs. */
#include "kernels.h"

#if defined(HAVE_AVX_VNNI_KERNELS)
#include "x86_intrinsics.h"

BEGIN_TARGET("avx2,fma,avxvnni")
#define KERNEL_TABLE avx_vnni_kernels
#define KERNEL_NAME "avx-vnni"
#define USE_AVX_VNNI 1
#include "../simd/x86_256.h"
#include "table.h"
END_TARGET
#endif
