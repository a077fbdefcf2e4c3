find_package(OpenSSL REQUIRED COMPONENTS Crypto)

stepwell_library(transport EXCLUDE mpi_module PUBLIC stepwell_device
                           PRIVATE Boost::headers OpenSSL::Crypto ${CMAKE_DL_LIBS})
set_source_files_properties(sum/tree_adder.cpp PROPERTIES COMPILE_OPTIONS -O3)

# All that needs MPI is a module of its own, so that programs start on hosts without it.
find_package(MPI COMPONENTS C)
if(MPI_C_FOUND)
  add_library(stepwell_mpi MODULE mpi_module/module.c)
  target_include_directories(stepwell_mpi PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(stepwell_mpi PRIVATE MPI::MPI_C)
  target_compile_options(stepwell_mpi PRIVATE -Wall -Wextra $<$<BOOL:${STEPWELL_WERROR}>:-Werror>)
  target_compile_definitions(stepwell_mpi PRIVATE STEPWELL_VERSION="${PROJECT_VERSION}")
  add_dependencies(stepwell_transport stepwell_mpi)
else()
  message(STATUS "MPI was not found; `stepwell build-mpi` can add its module later")
endif()
