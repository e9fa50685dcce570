// Written by policyport {{ version }}.
plugins {
    id("com.android.library")
}

android {
    namespace = "{{ package }}"
    compileSdk = 35

    defaultConfig {
        minSdk = 21
        consumerProguardFiles("consumer-rules.pro")
        testInstrumentationRunner = "androidx.test.runner.AndroidJUnitRunner"
    }

    // The self-test's APK would otherwise target minSdk, which Android 14 and later refuse to install.
    testOptions {
        targetSdk = 35
    }

    compileOptions {
        sourceCompatibility = JavaVersion.VERSION_1_8
        targetCompatibility = JavaVersion.VERSION_1_8
    }
}

dependencies {
    androidTestImplementation("androidx.test:runner:1.6.2")
    androidTestImplementation("junit:junit:4.13.2")
}
{% if "jni" in backends %}

android {
    externalNativeBuild {
        cmake {
            path = file("src/main/cpp/CMakeLists.txt")
        }
    }
}
{% endif %}
{% if "litert" in backends %}

dependencies {
    implementation("com.google.ai.edge.litert:litert:1.4.1")
}
{% endif %}
