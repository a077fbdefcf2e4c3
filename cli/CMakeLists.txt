find_package(CLI11 REQUIRED)

stepwell_library(cli EXCLUDE main.cpp PUBLIC stepwell_tools PRIVATE CLI11::CLI11)

# CLI11 runs once, for microseconds, and takes far longer to optimise.
set_source_files_properties(command_line.cpp PROPERTIES COMPILE_OPTIONS -O0)

add_executable(stepwell main.cpp)
target_link_libraries(stepwell PRIVATE stepwell_cli)
