/* Primitives in the compiler's generic vectors. */
#define LANES 4
#define TILE_ROWS 2
#define PRODUCT_ROWS 2
#define DIRECT_ROWS 4
#define TILE_VECS 2
#define KEY_VECS 2
#include "types.h"

#include "lanewise.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the kernels need a little-endian CPU"
#endif

INLINE vi low_halves(vi v) { return (vi)((vu)v << 16) >> 16; }

INLINE vi dot8(vi sum, vb codes, vi x) {
    vus even = ((vus)codes & 0xFF) * (vus)((vs)((vus)x << 8) >> 8);
    vus odd = ((vus)codes >> 8) * (vus)((vs)x >> 8);
    vi pairs = (vi)(even + odd); /* two products fit in 16 bits: see narrow_lines */
    return sum + low_halves(pairs) + (pairs >> 16);
}
INLINE vi dot16(vi sum, vi a, vi b) {
    return (vi)((vu)sum + (vu)(low_halves(a) * low_halves(b)) + (vu)((a >> 16) * (b >> 16)));
}
INLINE vb halve_sum(vb a, vb b) { return (a >> 1) + (b >> 1); }
INLINE vf vmax(vf a, vf b) { return (vf)(((a > b) & (vi)a) | (~(a > b) & (vi)b)); }
