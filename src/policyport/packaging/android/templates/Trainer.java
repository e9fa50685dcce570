{% from "macros.jinja" import act_methods, result_class, struct %}
// Written by policyport {{ version }}.
package {{ package }};

/**
 * The policy with weights that learn on this device, by {{ training.objective }}. It starts from the exported weights, and
 * {@code act} uses what has been learned so far. One thread at a time may use an instance.
 *
 * <p>An input that is null, has the wrong length or holds an impossible value, such as NaN or infinity,
 * raises IllegalArgumentException and leaves the weights as they were.
 */
public final class Trainer implements AutoCloseable {
    /** How many rows {@code train} takes. */
    public static final int BATCH = {{ training.batch }};

    private static final int WEIGHTS = 0;
    private static final int OPTIMIZER = 1;
    private static final int LOSS = 2;
    private static final int SKIPPED = 3;

    private final Struct inputs = {{ struct(inputs) }};
    private final Struct outputs = {{ struct(outputs) }};
    private final Struct stepInputs = {{ struct(step_inputs) }};
    private final Struct stepOutputs = {{ struct(step_outputs) }};
    private final Backend.Program program;
    private final Backend.Program step;
{{ result_class(outputs) }}
    /** Loads the exported weights, and an optimiser that has taken no step. */
    public Trainer(Backend backend) {
        stepInputs.tensor(WEIGHTS).fill(Backend.resource("weights.bin"));
        inputs.tensor(WEIGHTS).fill(stepInputs.tensor(WEIGHTS).memory);
        program = backend.openProgram("train_act", inputs, outputs);
        step = backend.openProgram("train_step", stepInputs, stepOutputs);
    }
{{ act_methods(inputs[1:], outputs) }}
    /**
     * Learns from one batch. Each array holds {@link #BATCH} rows, one after another.
     *
     {% for field in step_inputs[2:] %}
     * @param {{ field.variable }} {{ field.description }}
     {% endfor %}
     * @return the loss before the update; or NaN, with nothing changed, if it or its gradient is not finite
     */
    public float train({{ step_inputs[2:] | join(", ", "declaration") }}) {
        {% for field in step_inputs[2:] %}
        {{ field.put("this.stepInputs") }}
        {% endfor %}
        this.step.run();
        if (this.stepOutputs.tensor(SKIPPED).at(0) != 0) {
            return Float.NaN;
        }
        this.adopt(this.stepOutputs);
        return (float) this.stepOutputs.tensor(LOSS).at(0);
    }

    /** A copy of the weights. Saving progress is saving this and {@link #optimizer}. */
    public float[] weights() {
        return stepInputs.tensor(WEIGHTS).floats();
    }

    /** A copy of the optimiser's state. */
    public float[] optimizer() {
        return stepInputs.tensor(OPTIMIZER).floats();
    }

    /** Goes on from what {@link #weights} and {@link #optimizer} gave. */
    public void restore(float[] weights, float[] optimizer) {
        Struct checked = stepInputs.blank(); // so that neither takes effect if the other is refused
        checked.tensor(WEIGHTS).put(weights);
        checked.tensor(OPTIMIZER).put(optimizer);
        adopt(checked);
    }

    @Override
    public void close() {
        program.close();
        step.close();
    }

    private void run() {
        program.run();
    }

    private void adopt(Struct source) {
        inputs.tensor(WEIGHTS).fill(source.tensor(WEIGHTS).memory);
        stepInputs.tensor(WEIGHTS).fill(source.tensor(WEIGHTS).memory);
        stepInputs.tensor(OPTIMIZER).fill(source.tensor(OPTIMIZER).memory);
    }
}
