stepwell_library(coordinator PUBLIC stepwell_base)

# The simulator replaces it, so it is a unit of its own.
set_source_files_properties(rendezvous.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
