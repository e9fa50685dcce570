/* The loops that c_speed.py times from C, so that no call from Python is counted, and the machine's two limits. */
#include "quads.h"

typedef void step_function(const void *in, void *state, void *out);

void run_steps(step_function *step, const char *inputs, size_t input_bytes, size_t varied, void *state, void *out,
               size_t count) {
    for (size_t i = 0, row = 0; i < count; i++) {
        step(inputs + row * input_bytes, state, out);
        if (++row == varied) row = 0;
    }
}

/* Does `count` times 12 independent multiply-adds of whole vectors. */
float multiply(size_t count, float seed) {
    pp_vec sums[12], factor = pp_splat(seed), total = pp_splat(0.0f);
    PP_UNROLL for (int j = 0; j < 12; j++) sums[j] = pp_splat((float)j);
    for (size_t i = 0; i < count; i++) {
        PP_UNROLL for (int j = 0; j < 12; j++) sums[j] = pp_fma(factor, factor, sums[j]);
    }
    PP_UNROLL for (int j = 0; j < 12; j++) total = pp_add(total, sums[j]);
    return pp_total(total);
}

/* The same on float16 weights, which are widened first. They are few, so they stay in the first cache. */
float multiply_halves(size_t count, float seed) {
    static uint16_t PP_ALIGNED halves[12 * PP_LANES];
    pp_vec sums[12], factor = pp_splat(seed), total = pp_splat(0.0f);
    PP_UNROLL for (int j = 0; j < 12; j++) sums[j] = pp_splat((float)j);
    for (size_t i = 0; i < count; i++) {
        __asm__ volatile("" : : "r"(halves) : "memory"); /* or the compiler would widen only once */
        PP_UNROLL for (int j = 0; j < 12; j++) sums[j] = pp_fma(factor, pp_load_halves(halves + j * PP_LANES), sums[j]);
    }
    PP_UNROLL for (int j = 0; j < 12; j++) total = pp_add(total, sums[j]);
    return pp_total(total);
}

/* The same on bytes, of which each lane holds four. */
float multiply_bytes(size_t count, float seed) {
    pp_ints sums[12], x = pp_splat_int((int32_t)(1 / seed)), w = x;
    pp_vec total = pp_splat(0.0f);
    PP_UNROLL for (int j = 0; j < 12; j++) sums[j] = pp_splat_int(j);
    for (size_t i = 0; i < count; i++) {
        PP_UNROLL for (int j = 0; j < 12; j++) {
#if defined(__x86_64__) /* or the compiler would multiply only once */
            __asm__ volatile("" : "+x"(x));
#else
            __asm__ volatile("" : "+w"(x));
#endif
            sums[j] = pp_dot(sums[j], x, w);
        }
    }
    PP_UNROLL for (int j = 0; j < 12; j++) total = pp_add(total, pp_to_floats(sums[j]));
    return pp_total(total);
}

int multiplications_per_count(void) { return 12 * PP_LANES; }

/* Reads `size` floats `count` times over, from whichever cache holds them. */
float stream(void *buffer, size_t size, size_t count, int prefetch) {
    const float *data = (const float *)(void *)pp_aligned(buffer);
    pp_vec sums[8], total = pp_splat(0.0f);
    PP_UNROLL for (int j = 0; j < 8; j++) sums[j] = pp_splat(0.0f);
    for (size_t pass = 0; pass < count; pass++) {
        for (size_t i = 0; i + 8 * PP_LANES <= size; i += 8 * PP_LANES) {
            PP_UNROLL for (int j = 0; j < 8; j++) {
                if (prefetch && j * PP_LANES % 16 == 0) __builtin_prefetch(data + i + j * PP_LANES + 384);
                sums[j] = pp_add(sums[j], pp_load(data + i + j * PP_LANES));
            }
        }
    }
    PP_UNROLL for (int j = 0; j < 8; j++) total = pp_add(total, sums[j]);
    return pp_total(total);
}
