find_package(yaml-cpp REQUIRED)

# Ranking is part of the public library; the rest serves the program alone.
add_subdirectory(trials)
# yaml-cpp's target gained its namespace in 0.8.
set(yaml $<IF:$<TARGET_EXISTS:yaml-cpp::yaml-cpp>,yaml-cpp::yaml-cpp,yaml-cpp>)
stepwell_library(tools EXCLUDE trials PRIVATE ${yaml}
                 PUBLIC stepwell_trials stepwell_launch stepwell_models stepwell_worker)
