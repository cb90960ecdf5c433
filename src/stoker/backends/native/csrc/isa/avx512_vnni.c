/* AVX-512 with VNNI: Cascade Lake, Zen 4 and later. */
#include "kernels.h"

#if defined(HAVE_X86_KERNELS)
#include "x86_intrinsics.h"

BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512vl,avx512dq,avx512vnni")
#define KERNEL_TABLE avx512_vnni_kernels
#define KERNEL_NAME "avx512-vnni"
#define USE_VNNI 1
#include "../simd/x86_512.h"
#include "table.h"
END_TARGET
#endif
