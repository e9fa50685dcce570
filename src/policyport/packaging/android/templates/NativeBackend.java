// Written by policyport {{ version }}.
package {{ package }};

import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.List;

/** Runs the policy as compiled C. It needs no other library, and nothing of Android's. */
public final class NativeBackend extends Backend {
    private static final int OUTSIDE_SPACE = 2, NO_ACTION = 5; // statuses in policy.h

    /** In the order of the table in policy_jni.c. */
    private static final List<String> PROGRAMS = Arrays.asList("{{ programs | join('", "') }}");

    static {
        System.loadLibrary("{{ library }}");
    }

    @Override
    String recording() {
        return "{{ recording }}";
    }

    @Override
    Program openPolicy(Struct inputs, Struct state, Struct outputs, Struct nextState) {
        Program inPlace = open(PROGRAMS.indexOf("policy"), inputs, nextState, outputs);
        boolean hasStatus = hasStatus();
        return new Program() {
            @Override
            public void run() {
                nextState.fill(state.memory);
                inPlace.run();
            }

            @Override
            public boolean noticesNaN() {
                return hasStatus;
            }
        };
    }

    @Override
    Program openProgram(String name, Struct inputs, Struct outputs) {
        return open(PROGRAMS.indexOf(name), inputs, new Struct(), outputs);
    }

    private static Program open(int program, Struct inputs, Struct state, Struct outputs) {
        ByteBuffer workspace = ByteBuffer.allocateDirect(workspaceBytes(program));
        return () -> {
            // The inputs were checked as they were put in, so only what is computed from them can be refused.
            int status = run(program, inputs.memory, state.memory, outputs.memory, workspace);
            if (status == OUTSIDE_SPACE) throw new IllegalArgumentException("An input holds an index outside its space.");
            if (status == NO_ACTION) throw new IllegalArgumentException(Tensor.NO_ACTION);
            if (status != 0) {
                throw new IllegalArgumentException(
                        "The action or the next state would not be finite for these inputs. Check their size and units.");
            }
        };
    }

    private static native int workspaceBytes(int program);

    private static native boolean hasStatus();

    private static native int run(
            int program, ByteBuffer inputs, ByteBuffer state, ByteBuffer outputs, ByteBuffer workspace);

    /** Runs the self-test on a desktop JVM. */
    public static void main(String[] arguments) {
        System.out.println("The self-test passed on " + SelfTest.run(new NativeBackend()) + " steps.");
    }
}
