{% from "macros.jinja" import act_methods, result_class, struct %}
// Written by policyport {{ version }}.
package {{ package }};

/**
 * {{ title }}. It takes observations as the environment returns them, gives actions that
 * the environment accepts, and holds the state of one episode. One thread at a time may use an instance.
 *
 * <p>An input that is null, has the wrong length or holds an impossible value, such as NaN, raises
 * IllegalArgumentException and leaves the state as it was. So does a step whose action or next state would
 * not be finite. Infinity is a legal reading where the space allows it.
 */
public final class Policy implements AutoCloseable {
    final Struct inputs = {{ struct(inputs) }};
    final Struct outputs = {{ struct(outputs) }};
    private final Struct state = {{ struct(state) }};
    private final Struct nextState = {{ struct(next_state) }};
    private final Backend.Program program;
{{ result_class(outputs) }}
    /** Loads the policy, ready for its first episode. */
    public Policy(Backend backend) {
        program = backend.openPolicy(inputs, state, outputs, nextState);
    }

    /** Starts an episode. */
    public void reset() {
        state.clear();
    }
{{ act_methods(inputs, outputs) }}
    @Override
    public void close() {
        program.close();
    }

    private void run() {
        if (!program.noticesNaN()) {
            for (Tensor tensor : inputs.tensors) {
                tensor.checkClamped();
            }
        }
        program.run();
        {% for field in outputs if field.spec.role.value == "action" %}
        {% if may_give_no_action %}
        outputs.tensor({{ field.index }}).checkIsAction();
        {% endif %}
        outputs.tensor({{ field.index }}).checkFinite();
        {% endfor %}
        for (Tensor tensor : nextState.tensors) {
            tensor.checkFinite();
        }
        state.fill(nextState.memory);
    }
}
