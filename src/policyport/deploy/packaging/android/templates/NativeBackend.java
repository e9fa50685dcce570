// Written by policyport $version.
package $package;

import java.nio.ByteBuffer;

/** Runs the policy as compiled C. It needs no other library, and nothing of Android's. */
public final class NativeBackend extends Backend {
    static {
        System.loadLibrary("$library");
    }

    @Override
    Program openPolicy(Struct inputs, Struct state, Struct outputs, Struct nextState) {
        ByteBuffer workspace = ByteBuffer.allocateDirect(workspaceBytes());
        return () -> act(inputs.memory, state.memory, outputs.memory, workspace);
    }

    private static native int workspaceBytes();

    private static native void act(ByteBuffer inputs, ByteBuffer state, ByteBuffer outputs, ByteBuffer workspace);

    /** Runs the self-test on a desktop JVM. */
    public static void main(String[] arguments) {
        System.out.println("The self-test passed on " + SelfTest.run(new NativeBackend()) + " steps.");
    }
}
