// Written by policyport {{ version }}.
package {{ package }};

import static org.junit.Assert.assertEquals;

import android.content.Context;
import androidx.test.platform.app.InstrumentationRegistry;
import org.junit.Test;

/** Runs the self-test on a phone or an emulator. */
public final class PolicyTest {
    private final Context context = InstrumentationRegistry.getInstrumentation().getTargetContext();
{% for name, backend in backends.items() %}

    @Test
    public void {{ name }}ActsLikeTheOriginal() {
        assertEquals({{ steps[name] }}, SelfTest.run({{ backend.expression }}));
    }
{% endfor %}
}
