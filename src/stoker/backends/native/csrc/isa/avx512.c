/* AVX-512 without VNNI: Skylake servers. */
#include "kernels.h"

#if defined(HAVE_X86_KERNELS)
#include "x86_intrinsics.h"

BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512vl,avx512dq")
#define KERNEL_TABLE avx512_kernels
#define KERNEL_NAME "avx512"
#include "../simd/x86_512.h"
#include "table.h"
END_TARGET
#endif
