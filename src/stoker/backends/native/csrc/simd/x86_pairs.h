/* Dot products on x86 without VNNI, over `pair_products` and `pair_sums`, which are vpmaddubsw and
 * vpmaddwd at either width. `narrow_lines` says how far 16-bit sums can go. */
#define HAS_NARROW_SUMS 1

#if defined(STOKER_SIMDE)
/* Unsigned, so that they wrap as VNNI does: a NaN quantises to the most negative value. */
INLINE vi add32(vi sum, vi x) { return (vi)((vu)sum + (vu)x); }
INLINE vi add16(vi sum, vi x) { return (vi)((vus)sum + (vus)x); }
#else
/* Given only the operator, the compiler reorders a chain of sums and runs out of registers. Each of
 * these two ways to stop it was the faster where it is used. */
INLINE vi add32(vi sum, vi x) {
    __asm__("vpaddd %1, %0, %0" : "+v"(sum) : "v"(x));
    return sum;
}
INLINE vi add16(vi sum, vi x) {
    sum = (vi)((vus)sum + (vus)x);
    __asm__("" : "+v"(sum));
    return sum;
}
#endif

INLINE vi dot16(vi sum, vi a, vi b) { return add32(sum, pair_sums(a, b)); }
INLINE vi narrow_dot8(vi sums, vb codes, vi x) { return add16(sums, pair_products(codes, x)); }
INLINE vi widen_sums(vi sums) { return pair_sums(sums, (vi){0} + 0x10001); }
INLINE vi add_widened(vi sum, vi sums) { return dot16(sum, sums, (vi){0} + 0x10001); }
