find_package(OpenSSL REQUIRED COMPONENTS Crypto)

stepwell_library(transport EXCLUDE mpi_module PUBLIC stepwell_device
                           PRIVATE Boost::headers OpenSSL::Crypto ${CMAKE_DL_LIBS})
set_source_files_properties(sum/tree_adder.cpp PROPERTIES COMPILE_OPTIONS -O3)

# All that needs MPI is a module of its own, so that programs start on hosts without it.
find_package(MPI COMPONENTS C)
if(MPI_C_FOUND)
  add_library(stepwell_mpi MODULE mpi_module/module.cpp)
  target_link_libraries(stepwell_mpi PRIVATE stepwell_options MPI::MPI_C)
  target_compile_definitions(stepwell_mpi PRIVATE
    STEPWELL_VERSION="${PROJECT_VERSION}" OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
  set_target_properties(stepwell_mpi PROPERTIES CXX_VISIBILITY_PRESET hidden)
  add_dependencies(stepwell_transport stepwell_mpi)
else()
  message(WARNING "MPI was not found, so this stepwell will not run under mpirun or srun")
endif()
