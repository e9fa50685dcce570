/* Starts QEMU's Cortex-M4 board. If ACT names a function, which is linked with --wrap, it measures its stack. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define JOIN(a, b) a##b
#define NAMED(a, b) JOIN(a, b)
#define PAINT 0xA5C3E187u
#define PAINTED_WORDS 4096

#ifdef ACT
void NAMED(__real_, ACT)(const void *in, void *state, void *out, void *workspace);

static unsigned deepest;

void NAMED(__wrap_, ACT)(const void *in, void *state, void *out, void *workspace) {
    volatile uint32_t *top;
    __asm__ volatile("mov %0, sp" : "=r"(top));
    for (int i = 1; i <= PAINTED_WORDS; i++) top[-i] = PAINT;
    NAMED(__real_, ACT)(in, state, out, workspace);
    int words = PAINTED_WORDS;
    while (words > 0 && top[-words] == PAINT) words--;
    if (4u * words > deepest) deepest = 4u * words;
}

int __real_main(void);

int __wrap_main(void) {
    const int status = __real_main();
    printf("stack: %u\n", deepest);
    return status;
}
#endif

void _start(void);

static void reset(void) {
    *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20; /* turns the floating-point unit on */
    __asm__ volatile("dsb\n isb");
    _start();
}

static void fault(void) { _Exit(99); }

__attribute__((section(".vectors"), used)) static void (*const vectors[])(void) = {
    (void (*)(void))0x20400000, reset, fault, fault};
