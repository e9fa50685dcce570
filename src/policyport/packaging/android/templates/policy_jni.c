/* Written by policyport {{ version }}. Java's direct buffers are the C structs, so nothing is copied here. */
#include <jni.h>

#include "policy.h"

/* The C of earlier releases returns no status, and nor does a training step. */
{% macro returning(prefix, call) %}
#ifdef {{ prefix | upper }}_STATUS_OK
    return {{ prefix }}_{{ call }};
#else
    {{ prefix }}_{{ call }};
    return 0;
#endif
{%- endmacro %}
static int run_policy(void *in, void *state, void *out, void *workspace) {
{{ returning(prefix, "act_with(in, state, out, workspace)") }}
}

static jboolean has_status(JNIEnv *env, jclass owner) {
    (void)env, (void)owner;
#ifdef {{ prefix | upper }}_STATUS_OK
    return JNI_TRUE;
#else
    return JNI_FALSE;
#endif
}
{% for name, prefix in training_prefixes.items() %}

#include "{{ name }}.h"

static int run_{{ name }}(void *in, void *state, void *out, void *workspace) {
    (void)state;
{{ returning(prefix, "run_with(in, out, workspace)") }}
}
{% endfor %}

static const struct program {
    size_t input_bytes, state_bytes, output_bytes, workspace_bytes;
    int (*run)(void *in, void *state, void *out, void *workspace);
} programs[] = {
    {sizeof({{ prefix }}_inputs), sizeof({{ prefix }}_state), sizeof({{ prefix }}_outputs), {{ prefix | upper }}_WORKSPACE_BYTES, run_policy},
{% for name, prefix in training_prefixes.items() %}
    {sizeof({{ prefix }}_inputs), 1, sizeof({{ prefix }}_outputs), {{ prefix | upper }}_WORKSPACE_BYTES, run_{{ name }}},
{% endfor %}
};

static void refuse(JNIEnv *env) {
    jclass error = (*env)->FindClass(env, "java/lang/IllegalStateException");
    if (error) (*env)->ThrowNew(env, error, "The native library was built for another policy. Build it again.");
}

/* Each of these two gives NULL, with an exception pending, where Java and C disagree. */
static const struct program *find(JNIEnv *env, jint index) {
    if (index >= 0 && (size_t)index < sizeof programs / sizeof programs[0]) return &programs[index];
    refuse(env);
    return NULL;
}

static void *memory_of(JNIEnv *env, jobject buffer, size_t bytes) {
    if ((*env)->ExceptionCheck(env)) return NULL;
    if ((*env)->GetDirectBufferCapacity(env, buffer) == (jlong)bytes)
        return (*env)->GetDirectBufferAddress(env, buffer);
    refuse(env);
    return NULL;
}

static jint workspace_bytes(JNIEnv *env, jclass owner, jint index) {
    const struct program *program = find(env, index);
    (void)owner;
    return program ? (jint)program->workspace_bytes + 1 : 0; /* an empty buffer may have no address */
}

static jint run(
    JNIEnv *env, jclass owner, jint index, jobject inputs, jobject state, jobject outputs, jobject workspace) {
    const struct program *program = find(env, index);
    if (!program) return 0;
    void *in = memory_of(env, inputs, program->input_bytes);
    void *memory = memory_of(env, state, program->state_bytes);
    void *out = memory_of(env, outputs, program->output_bytes);
    void *scratch = memory_of(env, workspace, (size_t)workspace_bytes(env, owner, index));
    return in && memory && out && scratch ? program->run(in, memory, out, scratch) : 0;
}

#define BUFFER "Ljava/nio/ByteBuffer;"

JNIEXPORT jint JNICALL JNI_OnLoad(JavaVM *vm, void *reserved) {
    static const JNINativeMethod methods[] = {
        {"workspaceBytes", "(I)I", (void *)workspace_bytes},
        {"hasStatus", "()Z", (void *)has_status},
        {"run", "(I" BUFFER BUFFER BUFFER BUFFER ")I", (void *)run},
    };
    JNIEnv *env;
    (void)reserved;
    if ((*vm)->GetEnv(vm, (void **)&env, JNI_VERSION_1_6) != JNI_OK) return JNI_ERR;
    jclass owner = (*env)->FindClass(env, "{{ package_path }}/NativeBackend");
    jint count = sizeof methods / sizeof methods[0];
    return owner && (*env)->RegisterNatives(env, owner, methods, count) == JNI_OK ? JNI_VERSION_1_6 : JNI_ERR;
}
