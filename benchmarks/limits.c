/* What this CPU can do at best: prints bytes read, then 8-bit multiply-adds, per second. */
#include <immintrin.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { BYTES = 384 << 20, PASSES = 4, ROUNDS = 50000000, MAX_THREADS = 1024 };

#define EACH_SUM(text) ".irp r,0,1,2,3,4,5,6,7,8,9,10,11\n" text "\n.endr"
#if defined(__AVX512VNNI__)
#define MULTIPLY EACH_SUM("vpdpbusd %%zmm14, %%zmm15, %%zmm\\r")
#define PER_ROUND (12 * 64)
#elif defined(__AVXVNNI__)
#define MULTIPLY EACH_SUM("%{vex%} vpdpbusd %%ymm14, %%ymm15, %%ymm\\r")
#define PER_ROUND (12 * 32)
#else
#define MULTIPLY                                                                           \
    EACH_SUM("vpmaddubsw %%ymm14, %%ymm15, %%ymm12\n vpmaddwd %%ymm12, %%ymm13, %%ymm12\n" \
             "vpaddd %%ymm12, %%ymm\\r, %%ymm\\r")
#define PER_ROUND (12 * 32)
#endif

static char *memory;
static long threads;

static void *read_share(void *thread) {
    const char *share = memory + BYTES / threads / 64 * 64 * (long)thread;
    __m256i sum = _mm256_setzero_si256();
    for (int pass = 0; pass < PASSES; pass++)
        for (const char *line = share; line + 64 <= share + BYTES / threads; line += 64) {
            _mm_prefetch(line + 4096, _MM_HINT_T0);
            sum = _mm256_add_epi32(sum, _mm256_load_si256((const __m256i *)line));
        }
    return (void *)(long)_mm256_extract_epi32(sum, 0);
}

static void *multiply(void *thread) {
    for (long round = 0; round < ROUNDS; round++) __asm__ volatile(MULTIPLY ::: "memory");
    return thread;
}

static double seconds_on_all_threads(void *(*work)(void *)) {
    pthread_t handles[MAX_THREADS];
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (long i = 0; i < threads; i++) pthread_create(&handles[i], NULL, work, (void *)i);
    for (long i = 0; i < threads; i++) pthread_join(handles[i], NULL);
    clock_gettime(CLOCK_MONOTONIC, &end);
    return (end.tv_sec - start.tv_sec) + (end.tv_nsec - start.tv_nsec) * 1e-9;
}

int main(int argc, char **argv) {
    if (argc != 2 || (threads = atol(argv[1])) < 1 || threads > MAX_THREADS) return 2;
    memory = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(memory, BYTES, MADV_HUGEPAGE);
    memset(memory, 1, BYTES);
    printf("%g ", (double)BYTES * PASSES / seconds_on_all_threads(read_share));
    printf("%g\n", (double)threads * ROUNDS * PER_ROUND / seconds_on_all_threads(multiply));
}
