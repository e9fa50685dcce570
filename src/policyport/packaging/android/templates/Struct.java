// Written by policyport {{ version }}.
package {{ package }};

import java.nio.Buffer;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;

/** Tensors in one block of native memory, laid out as C lays out a struct of arrays. */
final class Struct {
    final Tensor[] tensors;
    final ByteBuffer memory;

    Struct(Tensor... tensors) {
        this.tensors = tensors;
        int[] offsets = new int[tensors.length];
        int end = 0;
        int alignment = 1;
        for (int i = 0; i < tensors.length; i++) {
            offsets[i] = roundUp(end, tensors[i].type.bytes);
            end = offsets[i] + tensors[i].byteCount();
            alignment = Math.max(alignment, tensors[i].type.bytes);
        }
        // C has no empty struct.
        memory = ByteBuffer.allocateDirect(Math.max(1, roundUp(end, alignment)));
        for (int i = 0; i < tensors.length; i++) {
            ByteBuffer view = memory.duplicate();
            // Older Android has these methods only on Buffer.
            ((Buffer) view).position(offsets[i]).limit(offsets[i] + tensors[i].byteCount());
            tensors[i].memory = view.slice().order(ByteOrder.nativeOrder());
        }
    }

    Tensor tensor(int index) {
        return tensors[index];
    }

    void clear() {
        fill(ByteBuffer.allocate(memory.capacity()));
    }

    /** Takes the bytes of a struct with the same layout. */
    void fill(ByteBuffer bytes) {
        memory.duplicate().put(bytes.duplicate());
    }

    /** The same tensors in new memory. */
    Struct blank() {
        Tensor[] copies = new Tensor[tensors.length];
        for (int i = 0; i < tensors.length; i++) {
            copies[i] = new Tensor(tensors[i].name, tensors[i].type, tensors[i].size);
        }
        return new Struct(copies);
    }

    private static int roundUp(int offset, int multiple) {
        return (offset + multiple - 1) / multiple * multiple;
    }
}
