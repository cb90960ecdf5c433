/* Which instruction sets this CPU and its operating system support. */
#include "kernels.h"

extern const Kernels avx512_kernels, avx_vnni_kernels, avx2_kernels, arm_dot_kernels,
    portable_kernels;

#if defined(STOKER_SIMDE)
#define SUPPORTS(feature) true
#define HAS_AVX_VNNI true
#elif defined(HAVE_X86_KERNELS)
#include <cpuid.h>
#define SUPPORTS(feature) __builtin_cpu_supports(feature)
#define HAS_AVX_VNNI has_avx_vnni()
static inline bool has_avx_vnni(void) {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 4 & 1);
}
#elif defined(HAVE_ARM_KERNELS) && defined(__linux__)
#include <sys/auxv.h>
#define HAS_ARM_DOT (getauxval(AT_HWCAP) & (1 << 20)) /* HWCAP_ASIMDDP */
#elif defined(__ARM_FEATURE_DOTPROD)
#define HAS_ARM_DOT true
#else
#define HAS_ARM_DOT false
#endif

int usable_kernels(const Kernels *sets[MAX_KERNEL_SETS]) {
    int count = 0;
#if defined(HAVE_X86_KERNELS)
    if (SUPPORTS("avx2") && SUPPORTS("fma")) {
        if (SUPPORTS("avx512vnni") && SUPPORTS("avx512bw") && SUPPORTS("avx512vl") &&
            SUPPORTS("avx512dq"))
            sets[count++] = &avx512_kernels;
#if defined(HAVE_AVX_VNNI_KERNELS)
        if (HAS_AVX_VNNI) sets[count++] = &avx_vnni_kernels;
#endif
        sets[count++] = &avx2_kernels;
    }
#elif defined(HAVE_ARM_KERNELS)
    if (HAS_ARM_DOT) sets[count++] = &arm_dot_kernels;
#endif
    sets[count++] = &portable_kernels;
    return count;
}
