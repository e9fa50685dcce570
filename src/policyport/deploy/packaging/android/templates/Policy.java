{% from "macros.jinja" import act_methods, result_class, struct %}
// Written by policyport {{ version }}.
package {{ package }};

/**
 * {{ title }}. It takes observations as the environment returns them, gives actions that
 * the environment accepts, and holds the state of one episode. One thread at a time may use an instance.
 *
 * <p>An input that is null, has the wrong length or holds an impossible value, such as NaN, raises
 * IllegalArgumentException and leaves the state as it was.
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
}
