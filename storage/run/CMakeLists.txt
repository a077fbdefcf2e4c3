find_package(simdjson REQUIRED)

stepwell_library(storage PUBLIC stepwell_stores stepwell_device PRIVATE Boost::headers simdjson::simdjson)

# The simulator replaces these, so each is a unit of its own: in every build, for ccache's sake.
set_source_files_properties(
  log/legality.cpp log/log_cursor.cpp ownership/claim.cpp ownership/process.cpp
  reading/pin_keeper.cpp retention/collector.cpp retention/plan.cpp
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
