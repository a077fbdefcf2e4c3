# What `cmake --install` and a wheel hold. stepwell finds its modules beside itself or in
# ../lib/stepwell, so the layout is fixed and a prefix can be moved.

set(modules "")
foreach(module stepwell_mpi)
  if(TARGET ${module})
    list(APPEND modules ${module})
  endif()
endforeach()
# Libraries that are not the system's, such as a cluster's own MPI, are found where they were.
set_target_properties(stepwell stepwell_shared ${modules} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

if(SKBUILD)
  install(TARGETS stepwell ${modules} DESTINATION stepwell)
  install(FILES python/_stepwell_command.py DESTINATION .)
  return()
endif()

install(TARGETS stepwell DESTINATION bin)
install(TARGETS stepwell_shared EXPORT stepwell DESTINATION lib)
if(modules)
  install(TARGETS ${modules} DESTINATION lib/stepwell)
endif()
install(DIRECTORY include/stepwell DESTINATION include)

install(EXPORT stepwell NAMESPACE stepwell:: FILE stepwell-config.cmake DESTINATION lib/cmake/stepwell)
include(CMakePackageConfigHelpers)
write_basic_package_version_file(stepwell-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/stepwell-config-version.cmake DESTINATION lib/cmake/stepwell)

configure_file(cmake/stepwell.pc.in stepwell.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/stepwell.pc DESTINATION lib/pkgconfig)
