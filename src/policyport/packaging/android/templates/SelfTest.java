// Written by policyport {{ version }}.
package {{ package }};

import java.nio.ByteBuffer;

/** Replays made-up steps on this device, and compares each output with that of the verified policy. */
public final class SelfTest {
    private SelfTest() {}

    /**
     * Runs the test.
     *
     * @return how many steps were replayed
     * @throws IllegalStateException at the first output that differs
     */
    public static int run(Backend backend) {
        ByteBuffer recording = Backend.resource(backend.recording());
        int steps = recording.getInt();
        int spareChoices = recording.getInt(); // in lower precision, this many may differ from the original's
        try (Policy policy = new Policy(backend)) {
            Struct recorded = policy.inputs.blank();
            byte[] bytes = new byte[recorded.memory.capacity()];
            for (int step = 0; step < steps; step++) {
                if (recording.get() != 0) {
                    policy.reset();
                }
                recording.get(bytes);
                recorded.fill(ByteBuffer.wrap(bytes));
                policy.act({% for field in inputs %}{{ field.get("recorded") }}{{ ", " if not loop.last }}{% endfor %});
                spareChoices = compare(step, policy.outputs, recording, spareChoices);
            }
        }
        return steps;
    }

    /** Returns how many choices may still differ. */
    private static int compare(int step, Struct outputs, ByteBuffer recording, int spareChoices) {
        for (Tensor tensor : outputs.tensors) {
            for (int i = 0; i < tensor.size; i++) {
                double low = recording.getDouble();
                double high = recording.getDouble();
                double value = tensor.at(i);
                boolean isWithin = low <= value && value <= high; // false for NaN
                if (!isWithin && (tensor.type == Tensor.Type.FLOAT32 || spareChoices-- == 0)) {
                    throw new IllegalStateException("At step " + step + ", " + tensor.name + "[" + i + "] is "
                            + value + ", but the original gave " + low + " to " + high + ".");
                }
            }
        }
        return spareChoices;
    }
}
