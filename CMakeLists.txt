# For FetchContent and add_subdirectory. It builds nothing: see docs/builds.md.
cmake_minimum_required(VERSION 3.14)
project(markpatch LANGUAGES NONE)
include(c_src/cmake/markpatchConfig.cmake)
