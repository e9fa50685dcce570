// Written by policyport $version.
package $package;

import java.io.BufferedInputStream;
import java.io.DataInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.nio.ByteBuffer;

/** Replays recorded steps on this device, and compares each action with the one that the original took. */
public final class SelfTest {
    private static final String RECORDING = "/$package_path/self_test.bin";
    private static final int STEPS = $steps;

    private SelfTest() {}

    /**
     * Runs the test.
     *
     * @return how many steps were replayed
     * @throws IllegalStateException at the first output that differs
     */
    public static int run(Backend backend) {
        InputStream resource = SelfTest.class.getResourceAsStream(RECORDING);
        if (resource == null) {
            throw new IllegalStateException("The Java resource " + RECORDING + " was not packaged.");
        }
        try (DataInputStream recording = new DataInputStream(new BufferedInputStream(resource));
                Policy policy = new Policy(backend)) {
            Struct recorded = policy.inputs.blank();
            byte[] bytes = new byte[recorded.memory.capacity()];
            for (int step = 0; step < STEPS; step++) {
                if (recording.readBoolean()) {
                    policy.reset();
                }
                recording.readFully(bytes);
                recorded.fill(ByteBuffer.wrap(bytes));
                policy.act($recorded_arguments);
                compare(step, policy.outputs, recording);
            }
            return STEPS;
        } catch (IOException error) {
            throw new IllegalStateException("Cannot read " + RECORDING + ".", error);
        }
    }

    private static void compare(int step, Struct outputs, DataInputStream recording) throws IOException {
        for (Tensor tensor : outputs.tensors) {
            for (int i = 0; i < tensor.size; i++) {
                double low = recording.readDouble();
                double high = recording.readDouble();
                double value = tensor.at(i);
                if (!(low <= value && value <= high)) { // also true for NaN
                    throw new IllegalStateException("At step " + step + ", " + tensor.name + "[" + i + "] is "
                            + value + ", but the original gave " + low + " to " + high + ".");
                }
            }
        }
    }
}
