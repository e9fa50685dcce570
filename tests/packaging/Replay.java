import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.lang.reflect.Array;
import java.lang.reflect.Constructor;
import java.lang.reflect.Field;
import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.lang.reflect.Modifier;
import java.util.StringJoiner;

/**
 * Calls the public methods of a generated class, as an app would. Takes the names of the class and of its back end.
 * Each line of input is a method and its arguments, and each line of output is the result as JSON. Values in an array
 * are joined by commas.
 */
public final class Replay {
    public static void main(String[] arguments) throws Exception {
        Class<?> type = Class.forName(arguments[0]);
        Class<?> backend = Class.forName(type.getPackageName() + "." + arguments[1]);
        Object subject = type.getConstructor(backend.getSuperclass()).newInstance(open(backend));
        BufferedReader lines = new BufferedReader(new InputStreamReader(System.in));
        for (String line = lines.readLine(); line != null; line = lines.readLine()) {
            try {
                System.out.println(json(call(subject, line.split(" "))));
            } catch (InvocationTargetException error) {
                System.out.println("! " + error.getCause());
            }
        }
    }

    /** LiteRT's back end takes a Context. */
    private static Object open(Class<?> backend) throws Exception {
        Constructor<?> constructor = backend.getConstructors()[0];
        if (constructor.getParameterCount() == 0) return constructor.newInstance();
        return constructor.newInstance(constructor.getParameterTypes()[0].getConstructor().newInstance());
    }

    private static Object call(Object subject, String[] words) throws Exception {
        for (Method method : subject.getClass().getMethods()) {
            if (method.getName().equals(words[0]) && method.getParameterCount() == words.length - 1) {
                Object[] values = new Object[words.length - 1];
                for (int i = 0; i < values.length; i++) {
                    values[i] = parse(method.getParameterTypes()[i], words[i + 1]);
                }
                return method.invoke(subject, values);
            }
        }
        throw new NoSuchMethodException(words[0]);
    }

    private static Object parse(Class<?> type, String text) {
        if (type.isArray()) {
            String[] parts = text.split(",");
            Object array = Array.newInstance(type.getComponentType(), parts.length);
            for (int i = 0; i < parts.length; i++) {
                Array.set(array, i, parse(type.getComponentType(), parts[i]));
            }
            return array;
        }
        double value = Double.parseDouble(text);
        if (type == boolean.class) return value != 0;
        if (type == byte.class) return (byte) (int) value;
        if (type == float.class) return (float) value;
        return (int) value;
    }

    private static String json(Object value) throws Exception {
        if (value == null || value instanceof Number || value instanceof Boolean) return String.valueOf(value);
        StringJoiner parts = new StringJoiner(",", "[", "]");
        if (value.getClass().isArray()) {
            for (int i = 0; i < Array.getLength(value); i++) parts.add(json(Array.get(value, i)));
        } else {
            for (Field field : value.getClass().getFields()) {
                if (!Modifier.isStatic(field.getModifiers())) parts.add(json(field.get(value)));
            }
        }
        return parts.toString();
    }
}
