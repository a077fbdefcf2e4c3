stepwell_unit_test(worker stepwell_worker)
stepwell_test_program(test_job SOURCES job.cpp storage_faults.cpp LIBRARIES stepwell_worker)

find_package(MPI COMPONENTS C)
if(MPI_C_FOUND)
  add_executable(own_sums own_sums.c)
  target_link_libraries(own_sums PRIVATE stepwell::stepwell MPI::MPI_C)
  # So that stacks show its functions by name.
  set_target_properties(own_sums PROPERTIES ENABLE_EXPORTS ON)
endif()
stepwell_test_program(sharded_job SOURCES sharded_job.cpp LIBRARIES stepwell_worker)
