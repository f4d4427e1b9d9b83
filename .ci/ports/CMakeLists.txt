# llama.cpp for the tests on other systems. Only ggml does arithmetic, so only it is optimised.
cmake_minimum_required(VERSION 3.20)
project(ports C CXX)

set(CMAKE_BUILD_TYPE Release)
set(CMAKE_C_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(BUILD_SHARED_LIBS ON CACHE BOOL "")
set(GGML_NATIVE OFF CACHE BOOL "")
set(GGML_OPENMP OFF CACHE BOOL "")
if(MINGW)
    add_compile_options(-Wa,-mbig-obj)
    add_compile_definitions(_WIN32_WINNT=0x0A00)
    # GCC doesn't align Windows' stack for AVX.
    add_compile_options(-Wa,-muse-unaligned-vector-move)
endif()

add_subdirectory(${LLAMA_SOURCE} llama.cpp)
if(MINGW)
    # mingw-w64 10 has these only for processes, where they are the same.
    include(CheckTypeSize)
    set(CMAKE_EXTRA_INCLUDE_FILES windows.h)
    check_type_size(THREAD_POWER_THROTTLING_STATE THREAD_THROTTLING)
    if(NOT THREAD_THROTTLING)
        foreach(name STATE CURRENT_VERSION EXECUTION_SPEED)
            target_compile_definitions(ggml-cpu PRIVATE THREAD_POWER_THROTTLING_${name}=PROCESS_POWER_THROTTLING_${name})
        endforeach()
    endif()
endif()
target_compile_options(llama PRIVATE -O0)
# Most of the remaining time would go to reading the same headers again.
target_precompile_headers(llama PRIVATE
    <algorithm> <array> <cmath> <functional> <map> <memory> <random> <set> <sstream> <string> <unordered_map> <vector>)
