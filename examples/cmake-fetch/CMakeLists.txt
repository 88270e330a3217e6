# cmake -B build -DMARKPATCH_REPOSITORY=URL && cmake --build build
cmake_minimum_required(VERSION 3.14)
project(app C)

include(FetchContent)
FetchContent_Declare(markpatch GIT_REPOSITORY "${MARKPATCH_REPOSITORY}" GIT_TAG main)
FetchContent_MakeAvailable(markpatch)

add_executable(app ../main.c)
target_link_libraries(app PRIVATE markpatch::markpatch)
markpatch_audit(app --require word) # only this line needs the command to be installed
