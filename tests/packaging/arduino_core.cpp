// As much of Arduino as the self-test's sketch uses, to run its loop once on a desktop.
#include <cstdint>
#include <iostream>

static struct {
    void begin(unsigned long) {}
    template <class T> void print(T value, int = 0) { std::cout << value; }
    template <class T> void println(T value, int = 0) { std::cout << value << "\n"; }
} Serial;

static unsigned long micros() { return 0; }
static void delay(unsigned long) {}

#include "SelfTest.ino"

int main() {
    setup();
    loop();
}
