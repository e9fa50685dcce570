# Written by policyport {{ version }}. Builds with the NDK, and on a desktop that has a JDK.
cmake_minimum_required(VERSION 3.18)
project({{ library }} C)

add_library({{ library }} SHARED policy_jni.c {{ programs | join(".c ") }}.c)
set_target_properties({{ library }} PROPERTIES C_STANDARD 99 C_VISIBILITY_PRESET hidden)
# Also in debug builds, where the kernels would otherwise be many times slower.
target_compile_options({{ library }} PRIVATE -O2 -fno-math-errno)
target_link_libraries({{ library }} PRIVATE m)

if(ANDROID)
    target_link_options({{ library }} PRIVATE "-Wl,-z,max-page-size=16384") # for devices with 16 KB pages
else()
    find_package(JNI QUIET) # only its headers are needed, which a headless JDK has too
    if(NOT JAVA_INCLUDE_PATH)
        message(FATAL_ERROR "jni.h was not found. Set JAVA_HOME to a JDK.")
    endif()
    target_include_directories({{ library }} PRIVATE "${JAVA_INCLUDE_PATH}" "${JAVA_INCLUDE_PATH2}")
endif()
