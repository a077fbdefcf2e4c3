option(STEPWELL_FUZZ "Build the fuzzer; needs clang" OFF)
set(STEPWELL_FUZZ_SECONDS 30 CACHE STRING "How long each fuzz target runs")

# Every build compiles the targets, so that they keep up with the code.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(fuzz_targets OBJECT ${sources})
stepwell_unite(fuzz_targets)
target_link_libraries(fuzz_targets PUBLIC stepwell_base)
if(NOT STEPWELL_FUZZ)
  target_compile_options(fuzz_targets PRIVATE -O0)
  return()
endif()

target_compile_options(stepwell_options INTERFACE
  -O1 -g1 -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)

# Only what the targets reach, since instrumented code is slow to build.
file(GLOB checkpoint_sources ${PROJECT_SOURCE_DIR}/storage/run/checkpoint/*.cpp)
list(FILTER checkpoint_sources EXCLUDE REGEX "/export\\.cpp$")
file(GLOB log_sources ${PROJECT_SOURCE_DIR}/storage/run/log/*.cpp
                     ${PROJECT_SOURCE_DIR}/storage/run/salvage/*.cpp)
list(FILTER log_sources EXCLUDE REGEX "/verify_log\\.cpp$")
set(other_sources storage/run/checksummed_json.cpp storage/stores/store.cpp storage/run/retention/plan.cpp
                  storage/run/ownership/heartbeat.cpp
                  storage/run/curves/event_file.cpp storage/run/curves/stall_json.cpp
                  transport/control/frame_decoder.cpp models/array.cpp)
list(TRANSFORM other_sources PREPEND ${PROJECT_SOURCE_DIR}/)

add_executable(fuzzer ${checkpoint_sources} ${log_sources} ${other_sources})
stepwell_unite(fuzzer)
find_package(simdjson CONFIG REQUIRED)
target_link_libraries(fuzzer PRIVATE fuzz_targets stepwell_coordinator Boost::headers
                                     simdjson::simdjson ${DEFLATE_LIBRARY})
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer,address,undefined)

foreach(target log manifest shard_header control events idx npy)
  add_test(NAME fuzz_${target}
           COMMAND fuzzer --target=${target} corpus/${target} -artifact_prefix=${target}-
                   -max_total_time=${STEPWELL_FUZZ_SECONDS} -max_len=8192 -timeout=30
                   -malloc_limit_mb=256 -print_final_stats=1)
  set_tests_properties(fuzz_${target} PROPERTIES LABELS fuzz)
endforeach()
