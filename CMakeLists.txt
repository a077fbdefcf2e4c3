cmake_minimum_required(VERSION 3.25)
project(stepwell VERSION 0.1.0 LANGUAGES C CXX)

option(STEPWELL_TESTS "Build the tests and benchmarks" OFF)
option(STEPWELL_PYTHON_PACKAGE "Build the Python package; always done with the tests" OFF)
option(STEPWELL_CUDA "Look for the CUDA Toolkit, which only the tests need" ON)
option(STEPWELL_WERROR "Treat compiler warnings as errors" OFF)
set(STEPWELL_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "stepwell needs GCC 12 or later, and this is ${CMAKE_CXX_COMPILER_VERSION}. "
                      "Name another in CXX, or run scripts/wheel, which fetches its own.")
endif()

include(cmake/targets.cmake)

find_package(Threads REQUIRED)
find_package(Boost 1.81 CONFIG REQUIRED)
find_package(fmt REQUIRED)
find_package(spdlog REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)

foreach(folder base device storage/stores storage/run transport coordinator worker models launch
               tools cli c_api)
  add_subdirectory(${folder})
endforeach()
include(cmake/shared_library.cmake)
include(cmake/install.cmake)

# A sanitized extension cannot be loaded into an ordinary Python.
if(STEPWELL_PYTHON_PACKAGE OR SKBUILD OR (STEPWELL_TESTS AND NOT STEPWELL_SANITIZE AND NOT STEPWELL_FUZZ))
  add_subdirectory(python)
endif()

if(STEPWELL_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
  add_subdirectory(examples)
endif()
