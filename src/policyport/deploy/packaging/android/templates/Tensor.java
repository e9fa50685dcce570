// Written by policyport {{ version }}.
package {{ package }};

import java.nio.ByteBuffer;
import java.util.Random;

/** One named array in a Struct. It checks what is put into it. */
final class Tensor {
    enum Type {
        FLOAT32(4), INT32(4), UINT8(1), BOOL(1);

        final int bytes;

        Type(int bytes) {
            this.bytes = bytes;
        }
    }

    final String name;
    final Type type;
    final int size;
    /** Set by the Struct. Its position stays at zero. */
    ByteBuffer memory;

    private int[] low = {Integer.MIN_VALUE};
    private int[] high = {Integer.MAX_VALUE};
    private int[] maskGroups = {};

    Tensor(String name, Type type, int size) {
        this.name = name;
        this.type = type;
        this.size = size;
    }

    /** Inclusive bounds: one for each value, or one for all. */
    Tensor within(int[] low, int[] high) {
        this.low = low;
        this.high = high;
        return this;
    }

    /** The lengths of the runs that each need one legal action. */
    Tensor mask(int[] groups) {
        maskGroups = groups;
        return this;
    }

    int byteCount() {
        return size * type.bytes;
    }

    void put(float... values) {
        checkLength(values == null ? -1 : values.length);
        for (float value : values) {
            if (Float.isNaN(value) || Float.isInfinite(value)) {
                throw refusal("holds " + value + ". A policy cannot act on that");
            }
        }
        memory.asFloatBuffer().put(values);
        checkMask();
    }

    void put(int... values) {
        checkLength(values == null ? -1 : values.length);
        for (int i = 0; i < size; i++) {
            int least = low[i % low.length];
            int most = high[i % high.length];
            if (values[i] < least || values[i] > most) {
                throw refusal("holds " + values[i] + ", outside its space of " + least + " to " + most);
            }
        }
        memory.asIntBuffer().put(values);
        checkMask();
    }

    void put(byte... values) {
        checkLength(values == null ? -1 : values.length);
        memory.duplicate().put(values);
        checkMask();
    }

    void put(boolean... values) {
        checkLength(values == null ? -1 : values.length);
        for (int i = 0; i < size; i++) {
            memory.put(i, (byte) (values[i] ? 1 : 0));
        }
        checkMask();
    }

    /** Takes the bytes of a tensor of the same type and size. */
    void fill(ByteBuffer bytes) {
        checkLength(bytes.remaining() / type.bytes);
        memory.duplicate().put(bytes.duplicate());
    }

    void drawUniform(Random random) {
        for (int i = 0; i < size; i++) {
            memory.putFloat(4 * i, random.nextFloat());
        }
    }

    void drawNormal(Random random) {
        for (int i = 0; i < size; i++) {
            memory.putFloat(4 * i, (float) random.nextGaussian());
        }
    }

    float[] floats() {
        float[] values = new float[size];
        memory.asFloatBuffer().get(values);
        return values;
    }

    int[] ints() {
        int[] values = new int[size];
        memory.asIntBuffer().get(values);
        return values;
    }

    byte[] bytes() {
        byte[] values = new byte[size];
        memory.duplicate().get(values);
        return values;
    }

    boolean[] booleans() {
        boolean[] values = new boolean[size];
        for (int i = 0; i < size; i++) {
            values[i] = memory.get(i) != 0;
        }
        return values;
    }

    /** One value, whatever the type. */
    double at(int index) {
        switch (type) {
            case FLOAT32:
                return memory.getFloat(4 * index);
            case INT32:
                return memory.getInt(4 * index);
            default:
                return memory.get(index) & 0xFF;
        }
    }

    private void checkLength(int length) {
        if (length != size) {
            throw refusal((length < 0 ? "is null" : "has " + length + " values") + ", expected " + size + " values");
        }
    }

    private void checkMask() {
        int start = 0;
        for (int length : maskGroups) {
            boolean any = false;
            for (int i = start; i < start + length; i++) {
                any |= at(i) != 0;
            }
            if (!any) {
                throw refusal("allows no legal action. At least one must be true");
            }
            start += length;
        }
    }

    private IllegalArgumentException refusal(String problem) {
        return new IllegalArgumentException(name + " " + problem + ".");
    }
}
