// Written by policyport $version.
package $package;

/** What does the arithmetic. Each Policy opens its own program, so several can share a Backend. */
public abstract class Backend {
    Backend() {}

    /** A computation that is bound to the structs that it reads and writes. */
    interface Program {
        void run();

        default void close() {}
    }

    /** A program that updates {@code state} in place. It may use {@code nextState} on the way. */
    abstract Program openPolicy(Struct inputs, Struct state, Struct outputs, Struct nextState);
}
