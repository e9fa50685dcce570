// Checks that the policy acts on this board as the original did. Open the serial monitor at 115200 baud.
#include <{{ stem }}_self_test.h>

static {{ pp }}_state state;
static {{ pp }}_outputs out;
static uint8_t workspace[{{ PP }}_WORKSPACE_BYTES];

void setup() {
  Serial.begin(115200);
}

void loop() {
  const unsigned long start = micros();
  const {{ pp }}_self_test_result result = {{ pp }}_self_test(&state, &out, workspace);
  const unsigned long elapsed = micros() - start;
  if (result.passed) {
    Serial.print("The self-test passed. Microseconds per step: ");
    Serial.println(elapsed / {{ PP }}_SELF_TEST_STEPS);
  } else {
    Serial.print("The self-test FAILED at step ");
    Serial.print(result.step);
    Serial.print(": ");
    Serial.print(result.output);
    Serial.print("[");
    Serial.print(result.index);
    Serial.print("] is ");
    Serial.print(result.value, 6);
    Serial.print(", but the original gave ");
    Serial.print(result.low, 6);
    Serial.print(" to ");
    Serial.println(result.high, 6);
  }
  delay(2000);
}
