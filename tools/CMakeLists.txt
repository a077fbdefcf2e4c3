# Ranking is part of the public library; the rest serves the program alone.
add_subdirectory(trials)
stepwell_library(tools EXCLUDE trials PUBLIC stepwell_trials stepwell_worker)
