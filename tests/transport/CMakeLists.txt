stepwell_unit_test(transport stepwell_transport)
stepwell_test_program(transport_rank SOURCES rank.cpp LIBRARIES stepwell_transport)

find_package(MPI COMPONENTS C)
if(NOT TARGET stepwell_mpi)
  add_test(NAME transport_mpi COMMAND ${CMAKE_COMMAND} -E echo "skipped: MPI was not found")
  set_tests_properties(transport_mpi PROPERTIES SKIP_REGULAR_EXPRESSION skipped)
  return()
endif()

stepwell_test_program(transport_suite SOURCES suite.cpp LIBRARIES stepwell_transport GTest::gmock ${CMAKE_DL_LIBS})

# add_suite(NAME RANKS FILTER LABEL)
function(add_suite name ranks filter label)
  add_test(NAME ${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/mpirun.sh -n ${ranks}
           $<TARGET_FILE:transport_suite> --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES LABELS ${label} TIMEOUT 900 PROCESSORS 2)
endfunction()

foreach(ranks 1 2 3 4 5)
  add_suite(transport_${ranks}_ranks ${ranks} On/* mpi)
endforeach()
add_suite(transport_links 3 On/Transport.*/Pairs:On/*/AHostEach mpi)
set_tests_properties(transport_links PROPERTIES
                     ENVIRONMENT "STEPWELL_MPI=off;HOME=${CMAKE_CURRENT_BINARY_DIR}")
add_suite(transport_past_2_gib 2 Huge.* long)
set_tests_properties(transport_past_2_gib PROPERTIES SKIP_REGULAR_EXPRESSION "SKIPPED.*Huge")

add_test(NAME transport_launch
         COMMAND ${STEPWELL_PYTHON} -m pytest -q -rs -p no:cacheprovider
                 ${CMAKE_CURRENT_SOURCE_DIR}/test_mpi_launch.py)
set_tests_properties(transport_launch PROPERTIES LABELS mpi TIMEOUT 900
                     ENVIRONMENT "STEPWELL_BUILD=${PROJECT_BINARY_DIR};PYTHONDONTWRITEBYTECODE=1")
