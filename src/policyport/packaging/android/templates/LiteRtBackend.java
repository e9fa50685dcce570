// Written by policyport {{ version }}.
package {{ package }};

import android.content.Context;
import android.content.res.AssetManager;
import java.io.IOException;
import java.io.InputStream;
import java.nio.Buffer;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.HashMap;
import java.util.Map;
import org.tensorflow.lite.Interpreter;

/** Runs the policy's .tflite asset through LiteRT's signature API. */
public final class LiteRtBackend extends Backend {
    private final AssetManager assets;

    public LiteRtBackend(Context context) {
        assets = context.getAssets();
    }

    @Override
    String recording() {
        return "{{ recording }}";
    }

    @Override
    Program openPolicy(Struct inputs, Struct state, Struct outputs, Struct nextState) {
        return open("policy", byName(inputs, state), byName(outputs, nextState));
    }

    @Override
    Program openProgram(String name, Struct inputs, Struct outputs) {
        return open(name, byName(inputs), byName(outputs));
    }

    private Program open(String name, Map<String, Object> inputs, Map<String, Object> outputs) {
        ByteBuffer model = read("{{ package_path }}/" + name + ".tflite");
        Interpreter interpreter = new Interpreter(model, new Interpreter.Options().setNumThreads(1));
        return new Program() {
            @Override
            public void run() {
                rewind(inputs);
                rewind(outputs);
                interpreter.runSignature(inputs, outputs, "serving_default");
            }

            @Override
            public void close() {
                interpreter.close();
            }
        };
    }

    /** LiteRT moves the position of a buffer, so it gets views of its own. */
    private static Map<String, Object> byName(Struct... structs) {
        Map<String, Object> buffers = new HashMap<>();
        for (Struct struct : structs) {
            for (Tensor tensor : struct.tensors) {
                buffers.put(tensor.name, tensor.memory.duplicate().order(ByteOrder.nativeOrder()));
            }
        }
        return buffers;
    }

    private static void rewind(Map<String, Object> buffers) {
        for (Object buffer : buffers.values()) {
            ((Buffer) buffer).rewind();
        }
    }

    /** Copied rather than mapped, so that it also works in an app that compresses its assets. */
    private ByteBuffer read(String asset) {
        try (InputStream stream = assets.open(asset)) {
            byte[] bytes = readAll(stream);
            ByteBuffer model = ByteBuffer.allocateDirect(bytes.length).order(ByteOrder.nativeOrder());
            model.duplicate().put(bytes);
            return model;
        } catch (IOException error) {
            throw new IllegalStateException("Cannot read the asset " + asset + ".", error);
        }
    }
}
