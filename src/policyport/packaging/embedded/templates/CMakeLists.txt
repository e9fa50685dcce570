# Written by policyport {{ version }}.
cmake_minimum_required(VERSION 3.21)
project({{ stem }} C)

add_library({{ stem }} STATIC src/{{ stem }}.c src/{{ stem }}_self_test.c)
target_include_directories({{ stem }} PUBLIC src)
target_compile_features({{ stem }} PRIVATE c_std_99)
if(CMAKE_C_COMPILER_ID MATCHES "GNU|Clang" AND NOT MSVC)
    # Optimised in debug builds too, and in sections that --gc-sections can drop.
    target_compile_options({{ stem }} PRIVATE $<$<CONFIG:,Debug>:-Os> -ffunction-sections -fdata-sections)
    target_link_libraries({{ stem }} PUBLIC m)
endif()

if(PROJECT_IS_TOP_LEVEL)
    add_executable({{ stem }}_self_test extras/self_test_main.c)
    target_link_libraries({{ stem }}_self_test PRIVATE {{ stem }})
    enable_testing()
    add_test(NAME {{ stem }}_self_test COMMAND {{ stem }}_self_test)
endif()
