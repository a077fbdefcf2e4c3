# libstepwell.so, which is what other projects link. It loads the MPI module from its own
# folder, so a program that uses it has nothing to copy or to find.

set(parts stepwell_c_api stepwell_trials stepwell_worker stepwell_coordinator stepwell_transport
          stepwell_storage stepwell_stores stepwell_device stepwell_base)
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_library(stepwell_shared SHARED ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
list(TRANSFORM parts REPLACE ".+" "$<TARGET_FILE:\\0>" OUTPUT_VARIABLE archives)
list(JOIN archives "," archives)
target_link_options(stepwell_shared PRIVATE
  "LINKER:--whole-archive,${archives},--no-whole-archive"
  "LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map")
target_link_libraries(stepwell_shared PRIVATE ${parts})
target_include_directories(stepwell_shared INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_compile_features(stepwell_shared INTERFACE cxx_std_20)
# The C++ interface may change with each minor version.
set_target_properties(stepwell_shared PROPERTIES
  OUTPUT_NAME stepwell EXPORT_NAME stepwell
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  LINK_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/exports.map)

if(NOT PROJECT_IS_TOP_LEVEL)
  add_library(stepwell::stepwell ALIAS stepwell_shared)
endif()
