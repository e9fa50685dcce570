/* Written by policyport $version. Java's direct buffers are the C structs, so nothing is copied here. */
#include <jni.h>

#include "policy.h"

static jint workspace_bytes(JNIEnv *env, jclass owner) {
    (void)env, (void)owner;
    return ${PREFIX}_WORKSPACE_BYTES + 1; /* an empty buffer may have no address */
}

/* The buffer's memory, or NULL with an exception pending if it is not of the size that C expects. */
static void *memory_of(JNIEnv *env, jobject buffer, size_t bytes) {
    if ((*env)->ExceptionCheck(env)) return NULL;
    if ((*env)->GetDirectBufferCapacity(env, buffer) == (jlong)bytes)
        return (*env)->GetDirectBufferAddress(env, buffer);
    jclass error = (*env)->FindClass(env, "java/lang/IllegalStateException");
    if (error) (*env)->ThrowNew(env, error, "The native library was built for another policy. Build it again.");
    return NULL;
}

static void act(JNIEnv *env, jclass owner, jobject inputs, jobject state, jobject outputs, jobject workspace) {
    const ${prefix}_inputs *in = memory_of(env, inputs, sizeof *in);
    ${prefix}_state *memory = memory_of(env, state, sizeof *memory);
    ${prefix}_outputs *out = memory_of(env, outputs, sizeof *out);
    void *scratch = memory_of(env, workspace, (size_t)workspace_bytes(env, owner));
    if (in && memory && out && scratch) ${prefix}_act_with(in, memory, out, scratch);
}

#define BUFFER "Ljava/nio/ByteBuffer;"

JNIEXPORT jint JNICALL JNI_OnLoad(JavaVM *vm, void *reserved) {
    static const JNINativeMethod methods[] = {
        {"workspaceBytes", "()I", (void *)workspace_bytes},
        {"act", "(" BUFFER BUFFER BUFFER BUFFER ")V", (void *)act},
    };
    JNIEnv *env;
    (void)reserved;
    if ((*vm)->GetEnv(vm, (void **)&env, JNI_VERSION_1_6) != JNI_OK) return JNI_ERR;
    jclass owner = (*env)->FindClass(env, "$package_path/NativeBackend");
    jint count = sizeof methods / sizeof methods[0];
    return owner && (*env)->RegisterNatives(env, owner, methods, count) == JNI_OK ? JNI_VERSION_1_6 : JNI_ERR;
}
