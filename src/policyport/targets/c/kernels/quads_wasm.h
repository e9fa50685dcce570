#define PP_INPUT_SHIFT 0
typedef v128_t pp_ints;

PP_INLINE pp_ints pp_splat_int(int32_t x) { return wasm_i32x4_splat(x); }
PP_INLINE pp_vec pp_to_floats(pp_ints v) { return wasm_f32x4_convert_i32x4(v); }

PP_INLINE pp_ints pp_dot(pp_ints sums, pp_ints x, pp_ints w) {
    const v128_t even_inputs = wasm_v128_and(x, wasm_i16x8_splat(0xFF)), odd_inputs = wasm_u16x8_shr(x, 8);
    const v128_t even = wasm_i32x4_dot_i16x8(even_inputs, wasm_i16x8_shr(wasm_i16x8_shl(w, 8), 8));
    return wasm_i32x4_add(sums, wasm_i32x4_add(even, wasm_i32x4_dot_i16x8(odd_inputs, wasm_i16x8_shr(w, 8))));
}

PP_INLINE void pp_store_low_bytes(uint8_t *p, pp_vec v) {
    wasm_v128_store32_lane(p, wasm_i8x16_shuffle(v, v, 0, 4, 8, 12, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0), 0);
}

PP_INLINE float pp_highest(pp_vec v) {
    v = pp_above(v, wasm_i32x4_shuffle(v, v, 2, 3, 2, 3));
    return wasm_f32x4_extract_lane(pp_above(v, wasm_i32x4_shuffle(v, v, 1, 1, 1, 1)), 0);
}
