find_package(yaml-cpp REQUIRED)

# Ranking is part of the public library; the rest serves the program alone.
add_subdirectory(trials)
# yaml-cpp's target gained its namespace in 0.8.
set(yaml $<IF:$<TARGET_EXISTS:yaml-cpp::yaml-cpp>,yaml-cpp::yaml-cpp,yaml-cpp>)
stepwell_library(tools EXCLUDE trials PRIVATE ${yaml}
                 PUBLIC stepwell_trials stepwell_launch stepwell_models stepwell_worker)

# `stepwell build-mpi` holds the MPI module's source, as one file.
set(api ${PROJECT_SOURCE_DIR}/transport/mpi/api.h)
set(module ${PROJECT_SOURCE_DIR}/transport/mpi_module/module.c)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${api} ${module})
file(READ ${api} api)
file(READ ${module} module)
string(REPLACE "#pragma once" "" api "${api}")
string(REPLACE "#include \"transport/mpi/api.h\"" "${api}" module "${module}")
file(CONFIGURE OUTPUT tools/mpi_module_source.inc CONTENT "R\"source(@module@)source\"\n" @ONLY)
target_include_directories(stepwell_tools PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
