# llama.cpp's shared libraries for the tests on other systems. Only ggml does arithmetic, so only it is optimised.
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
target_compile_options(llama PRIVATE -O0)
