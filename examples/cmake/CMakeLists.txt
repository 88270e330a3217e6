# With markpatch installed: cmake -B build && cmake --build build
cmake_minimum_required(VERSION 3.14)
project(app C)

find_package(markpatch REQUIRED)

add_executable(app ../main.c)
target_link_libraries(app PRIVATE markpatch::markpatch)
markpatch_audit(app --require word)
