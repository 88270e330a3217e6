# find_package(markpatch) defines the header-only target markpatch::markpatch, and the function
#
#   markpatch_audit(TARGET [OPTION...])
#
# which runs `markpatch audit` with those options whenever TARGET is linked, and fails the build on a finding.

get_filename_component(_markpatch_include "${CMAKE_CURRENT_LIST_DIR}/../include" ABSOLUTE)
if(NOT TARGET markpatch::markpatch)
  add_library(markpatch::markpatch INTERFACE IMPORTED GLOBAL)
  set_target_properties(markpatch::markpatch PROPERTIES INTERFACE_INCLUDE_DIRECTORIES "${_markpatch_include}")
endif()
unset(_markpatch_include)

# An installed package is in PREFIX/lib/pythonX.Y/site-packages, and its command in PREFIX/bin.
find_program(MARKPATCH_EXECUTABLE markpatch HINTS "${CMAKE_CURRENT_LIST_DIR}/../../../../../../bin"
             DOC "The markpatch command" NO_CMAKE_FIND_ROOT_PATH)

function(markpatch_audit target)
  if(NOT MARKPATCH_EXECUTABLE)
    message(FATAL_ERROR "markpatch_audit(${target}) needs the markpatch command. "
                        "Install markpatch with pip, or set MARKPATCH_EXECUTABLE.")
  endif()
  add_custom_command(TARGET ${target} POST_BUILD
                     COMMAND "${MARKPATCH_EXECUTABLE}" audit "$<TARGET_FILE:${target}>" ${ARGN}
                     WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
                     COMMENT "Auditing the markers of ${target}" VERBATIM)
endfunction()
