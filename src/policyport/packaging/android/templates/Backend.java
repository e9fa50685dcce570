// Written by policyport {{ version }}.
package {{ package }};

import java.io.ByteArrayOutputStream;
import java.io.FileNotFoundException;
import java.io.IOException;
import java.io.InputStream;
import java.nio.ByteBuffer;

/** What does the arithmetic. Each user of a Backend opens its own programs, so several can share one. */
public abstract class Backend {
    Backend() {}

    /** A computation that is bound to the structs that it reads and writes. */
    interface Program {
        void run();

        /** Whether {@code run} throws if an infinite reading turns into NaN, where a ReLU or an argmax could hide it. */
        default boolean noticesNaN() {
            return false;
        }

        default void close() {}
    }

    /** A program that writes {@code outputs} and {@code nextState}, and leaves {@code state} as it is. */
    abstract Program openPolicy(Struct inputs, Struct state, Struct outputs, Struct nextState);

    /** The resource with the steps that the self-test replays. */
    abstract String recording();

    /** One of the training programs, in a module that has them. */
    abstract Program openProgram(String name, Struct inputs, Struct outputs);

    /** Java resources, unlike assets, need no Context and are there on a desktop too. */
    static ByteBuffer resource(String name) {
        String path = "/{{ package_path }}/" + name;
        try (InputStream stream = Backend.class.getResourceAsStream(path)) {
            if (stream == null) {
                throw new FileNotFoundException(path);
            }
            return ByteBuffer.wrap(readAll(stream));
        } catch (IOException error) {
            throw new IllegalStateException("Cannot read the Java resource " + path + ".", error);
        }
    }

    static byte[] readAll(InputStream stream) throws IOException {
        ByteArrayOutputStream bytes = new ByteArrayOutputStream();
        byte[] chunk = new byte[1 << 16];
        for (int count = stream.read(chunk); count >= 0; count = stream.read(chunk)) {
            bytes.write(chunk, 0, count);
        }
        return bytes.toByteArray();
    }
}
