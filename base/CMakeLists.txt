find_path(RAPIDJSON_INCLUDE_DIR rapidjson/encodedstream.h REQUIRED)
find_path(ISAL_INCLUDE_DIR isa-l/crc.h REQUIRED)
find_library(ISAL_LIBRARY isal REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

stepwell_library(base PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads
                      PRIVATE Boost::headers spdlog::spdlog ${ISAL_LIBRARY} ${CMAKE_DL_LIBS})
target_include_directories(stepwell_base SYSTEM PRIVATE ${RAPIDJSON_INCLUDE_DIR} ${ISAL_INCLUDE_DIR}
                                                        ${XXHASH_INCLUDE_DIR})
set_source_files_properties(text.cpp PROPERTIES COMPILE_DEFINITIONS STEPWELL_VERSION="${PROJECT_VERSION}")

# xxHash does not compile at -Og, which the sanitizers use.
set_source_files_properties(hash_kernel.cpp PROPERTIES COMPILE_OPTIONS -O3)

if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  foreach(set avx2 avx512f)
    add_library(stepwell_hash_${set} OBJECT hash_kernel.cpp)
    target_link_libraries(stepwell_hash_${set} PRIVATE stepwell_options)
    target_include_directories(stepwell_hash_${set} SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
    # GCC 12 warns of its own AVX-512 header.
    target_compile_options(stepwell_hash_${set} PRIVATE -m${set} -Wno-uninitialized)
    target_compile_definitions(stepwell_hash_${set} PRIVATE STEPWELL_HASH_KERNEL=xxh3_${set})
    target_sources(stepwell_base PRIVATE $<TARGET_OBJECTS:stepwell_hash_${set}>)
  endforeach()
endif()
