// Written by policyport {{ version }}.
package {{ package }};

import java.nio.ByteBuffer;
import java.nio.FloatBuffer;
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

    private static final int PLUS_INFINITY = 2;
    private static final int MINUS_INFINITY = 4;

    final String name;
    final Type type;
    final int size;
    /** Set by the Struct. Its position stays at zero. */
    ByteBuffer memory;

    private int[] low = {Integer.MIN_VALUE};
    private int[] high = {Integer.MAX_VALUE};
    private int[] maskGroups = {};
    private int[] outside;
    private int[] unclamped = {};

    Tensor(String name, Type type, int size) {
        this.name = name;
        this.type = type;
        this.size = size;
        outside = new int[] {0, size, PLUS_INFINITY | MINUS_INFINITY};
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

    /**
     * Lets infinity in. Each array lists runs of values as a start, a length and the infinities that are meant:
     * those outside the space, and those that the policy does not make finite itself.
     */
    Tensor infinite(int[] outside, int[] unclamped) {
        this.outside = outside;
        this.unclamped = unclamped;
        return this;
    }

    int byteCount() {
        return size * type.bytes;
    }

    void put(float... values) {
        checkLength(values == null ? -1 : values.length);
        for (float value : values) {
            if (Float.isNaN(value)) {
                throw refusal("holds NaN. A policy cannot act on that");
            }
        }
        checkInfinities(FloatBuffer.wrap(values), outside, ", outside its space");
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

    void checkClamped() {
        checkInfinities(memory.asFloatBuffer(), unclamped,
                ", which the policy does not clamp, and this back end would not notice a NaN. Clamp it first");
    }

    /** Checks a result. */
    void checkFinite() {
        for (int i = 0; type == Type.FLOAT32 && i < size; i++) {
            float value = memory.getFloat(4 * i);
            if (Float.isNaN(value) || Float.isInfinite(value)) {
                throw refusal("would hold " + value + " for these inputs. Check their size and units");
            }
        }
    }

    static final String NO_ACTION =
            "The policy has no action for these inputs: a loop reached its limit, or an index chose no branch.";

    /** A step that gave no action marks it with NaN, or with the lowest integer. */
    void checkIsAction() {
        boolean isMarked = type == Type.FLOAT32
                ? Float.isNaN(memory.getFloat(0))
                : type == Type.INT32 && memory.getInt(0) == Integer.MIN_VALUE;
        if (isMarked) throw new IllegalArgumentException(NO_ACTION);
    }

    private void checkInfinities(FloatBuffer values, int[] runs, String reason) {
        for (int run = 0; run < runs.length; run += 3) {
            for (int i = runs[run]; i < runs[run] + runs[run + 1]; i++) {
                float value = values.get(i);
                if (Float.isInfinite(value) && (runs[run + 2] & (value > 0 ? PLUS_INFINITY : MINUS_INFINITY)) != 0) {
                    throw refusal("holds " + value + reason);
                }
            }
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
