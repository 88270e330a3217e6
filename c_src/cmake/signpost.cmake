# Installed as PREFIX/share/cmake/markpatch/markpatchConfig.cmake, where CMake looks if PREFIX/bin is on the PATH.
# It asks the markpatch command where Python installed the real markpatchConfig.cmake, and includes that file.
get_filename_component(_markpatch_bin "${CMAKE_CURRENT_LIST_DIR}/../../../bin" ABSOLUTE)
find_program(MARKPATCH_EXECUTABLE markpatch HINTS "${_markpatch_bin}"
             DOC "The markpatch command" NO_CMAKE_FIND_ROOT_PATH)
execute_process(COMMAND "${MARKPATCH_EXECUTABLE}" config --cmake-dir
                OUTPUT_VARIABLE _markpatch_dir OUTPUT_STRIP_TRAILING_WHITESPACE)
include("${_markpatch_dir}/markpatchConfig.cmake")
unset(_markpatch_bin)
unset(_markpatch_dir)
