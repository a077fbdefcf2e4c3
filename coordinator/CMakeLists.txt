stepwell_library(coordinator PUBLIC stepwell_base)

# The simulator replaces these, so each is a unit of its own.
set_source_files_properties(rendezvous_plans.cpp rendezvous_verdicts.cpp
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
