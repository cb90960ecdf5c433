/* Which instruction sets this CPU and its operating system support. */
#include "kernels.h"

#include <pthread.h>

#if defined(STOKER_SIMDE)
#define SUPPORTS(feature) true
#define HAS_AVX_VNNI true
#define HAS_AMX true
#elif defined(HAVE_X86_KERNELS)
#include <cpuid.h>
#define SUPPORTS(feature) __builtin_cpu_supports(feature)
#define HAS_AVX_VNNI has_avx_vnni()
static inline bool has_avx_vnni(void) {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 4 & 1);
}
#if defined(HAVE_AMX_KERNELS)
#include <sys/syscall.h>
#include <unistd.h>
#define HAS_AMX may_use_amx()
/* Linux gives a process the tiles' state only when asked, from version 5.16 on. */
static bool may_use_amx(void) {
    enum { AMX_TILE_AND_INT8 = 3 << 24, ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
           (edx & AMX_TILE_AND_INT8) == AMX_TILE_AND_INT8 &&
           !syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA);
}
#endif
#elif defined(HAVE_ARM_KERNELS) && defined(__linux__)
#include <sys/auxv.h>
#define HAS_ARM_DOT (getauxval(AT_HWCAP) & (1 << 20)) /* HWCAP_ASIMDDP */
#define HAS_I8MM (getauxval(AT_HWCAP2) & (1 << 13))   /* HWCAP2_I8MM */
#elif defined(__ARM_FEATURE_DOTPROD)
#define HAS_ARM_DOT true
#else
#define HAS_ARM_DOT false
#endif

static Kernels usable[MAX_KERNEL_SETS];
static int count;

/* A set that differs from another only in its products. */
static inline void add_extension(const char *name, const Kernels *base, MultiplyPanels *multiply) {
    usable[count] = *base;
    usable[count].name = name;
    usable[count++].multiply_panels = multiply;
}

static void detect(void) {
#if defined(HAVE_X86_KERNELS)
    if (SUPPORTS("avx2") && SUPPORTS("fma")) {
        bool has_avx512 = SUPPORTS("avx512bw") && SUPPORTS("avx512vl") && SUPPORTS("avx512dq");
        if (has_avx512 && SUPPORTS("avx512vnni")) {
#if defined(HAVE_AMX_KERNELS)
            if (HAS_AMX) add_extension("amx", &avx512_vnni_kernels, amx_multiply_panels);
#endif
            usable[count++] = avx512_vnni_kernels;
        }
#if defined(HAVE_AVX_VNNI_KERNELS)
        if (HAS_AVX_VNNI) usable[count++] = avx_vnni_kernels;
#endif
        if (has_avx512) usable[count++] = avx512_kernels;
        usable[count++] = avx2_kernels;
    }
#elif defined(HAVE_ARM_KERNELS)
    if (HAS_ARM_DOT) {
#if defined(HAVE_I8MM_KERNELS)
        if (HAS_I8MM) add_extension("arm-i8mm", &arm_dot_kernels, i8mm_multiply_panels);
#endif
        usable[count++] = arm_dot_kernels;
    }
#endif
    usable[count++] = portable_kernels;
}

int usable_kernels(const Kernels *sets[MAX_KERNEL_SETS]) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, detect);
    for (int i = 0; i < count; i++) sets[i] = &usable[i];
    return count;
}
