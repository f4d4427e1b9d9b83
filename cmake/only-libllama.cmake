# llama-cpp-python always turns on llama.cpp's `common` library, which only llama.cpp's own programs use.
# CMake reads this file inside llama.cpp's project, where a plain variable outranks that choice.
set(LLAMA_BUILD_COMMON OFF)
