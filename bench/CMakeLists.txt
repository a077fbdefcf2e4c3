# One program for each source file, under the file's name.
add_custom_target(benchmarks DEPENDS stepwell sharded_job)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source ${sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE stepwell_worker stepwell_models)
  add_dependencies(benchmarks ${name})
endforeach()
