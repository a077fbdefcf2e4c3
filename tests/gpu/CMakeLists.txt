# The kernels' arithmetic is tested in every build; the rest needs the stand-in or a GPU.
file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
stepwell_test_program(gpu_test SOURCES ${sources}
                      LIBRARIES stepwell_worker stepwell_models GTest::gmock_main)
add_test(NAME gpu_arithmetic COMMAND gpu_test --gtest_brief=1 --gtest_filter=Arithmetic.*)
set_tests_properties(gpu_arithmetic PROPERTIES LABELS unit TIMEOUT 600)

# Only these tests need the toolkit, for its headers.
if(STEPWELL_CUDA)
  find_package(CUDAToolkit 12 QUIET)
endif()
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV NCCL_HOME PATH_SUFFIXES include)
if(NOT CUDAToolkit_FOUND OR NOT NCCL_INCLUDE_DIR)
  add_test(NAME gpu COMMAND ${CMAKE_COMMAND} -E echo "skipped: needs the headers of CUDA and NCCL")
  set_tests_properties(gpu PROPERTIES SKIP_REGULAR_EXPRESSION skipped)
  return()
endif()

stepwell_test_program(gpu_headers_test SOURCES headers/headers_test.cpp
                      LIBRARIES stepwell_device GTest::gmock_main)
target_include_directories(gpu_headers_test SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
add_test(NAME gpu_headers COMMAND gpu_headers_test --gtest_brief=1)
set_tests_properties(gpu_headers PROPERTIES LABELS unit TIMEOUT 600)

# One library under the names of all three, in a folder of its own; see stand_in/controls.h.
set(folder ${PROJECT_BINARY_DIR}/stand_in)
file(GLOB sources CONFIGURE_DEPENDS stand_in/*.cpp)
add_library(stand_in SHARED ${sources})
stepwell_unite(stand_in)
target_link_libraries(stand_in PRIVATE stepwell_options)
target_include_directories(stand_in SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
target_compile_options(stand_in PRIVATE -O1)
set_target_properties(stand_in PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${folder} OUTPUT_NAME cuda SUFFIX .so.1)
file(MAKE_DIRECTORY ${folder})
foreach(name libstand_in.so libnccl.so.2 libcublas.so.12 libcublas.so.13)
  file(CREATE_LINK libcuda.so.1 ${folder}/${name} SYMBOLIC)
endforeach()

# on_stand_in(NAME LABEL COMMAND...)
function(on_stand_in name label)
  add_test(NAME ${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/on_stand_in.sh ${folder} ${ARGN})
  set_tests_properties(${name} PROPERTIES LABELS ${label} TIMEOUT 900 PROCESSORS 2)
endfunction()

on_stand_in(gpu unit $<TARGET_FILE:gpu_test> --gtest_brief=1 --gtest_filter=-Arithmetic.*)
if(TARGET stepwell_mpi)
  foreach(ranks 1 2 3 4)
    on_stand_in(gpu_transport_${ranks}_ranks mpi ${PROJECT_SOURCE_DIR}/tests/transport/mpirun.sh
                -n ${ranks} $<TARGET_FILE:transport_suite> --gtest_brief=1 --gtest_filter=OnGpu/*)
  endforeach()
  # What scripts/test-gpu runs.
  add_custom_target(gpu_checks)
  add_dependencies(gpu_checks stepwell stepwell_shared stand_in gpu_test transport_suite gpu_bench)
endif()
