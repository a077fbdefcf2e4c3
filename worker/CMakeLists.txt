# Before glibc 2.34, timers are in librt.
stepwell_library(worker PUBLIC stepwell_storage stepwell_transport stepwell_coordinator PRIVATE rt)
set_source_files_properties(saving/nan_scan.cpp PROPERTIES COMPILE_OPTIONS -O3)

# What users link: the public headers alone, and none of this project's compiler options.
add_library(stepwell_api INTERFACE)
target_include_directories(stepwell_api INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_compile_features(stepwell_api INTERFACE cxx_std_20)
target_link_libraries(stepwell_api INTERFACE $<LINK_ONLY:stepwell_worker> $<LINK_ONLY:stepwell_trials>
                                             $<LINK_ONLY:stepwell_c_api>)
# Other projects get the shared library under this name.
if(PROJECT_IS_TOP_LEVEL)
  add_library(stepwell::stepwell ALIAS stepwell_api)
endif()
