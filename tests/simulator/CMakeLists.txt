# The simulator has one thread, so ThreadSanitizer has nothing to find in it.
if(STEPWELL_SANITIZE MATCHES thread)
  return()
endif()
find_package(Boost 1.81 CONFIG REQUIRED COMPONENTS context)

# Optimised, unlike other test code, and given the few parts of worker/ that need no socket.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/(main|stand_ins)\\.cpp$")
foreach(source control/owner_duties startup/starting_point)
  list(APPEND sources ${PROJECT_SOURCE_DIR}/worker/${source}.cpp)
endforeach()
add_library(simulation STATIC ${sources})
stepwell_unite(simulation)
# The linker can replace only a file that is a unit of its own. storage/ lists more of them.
set_source_files_properties(faulty_store.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(simulation PUBLIC stepwell_storage stepwell_coordinator Boost::context)
add_library(simulator_objects OBJECT main.cpp stand_ins.cpp)
target_link_libraries(simulator_objects PUBLIC simulation)

add_executable(simulator)
target_link_libraries(simulator PRIVATE simulator_objects)
add_test(NAME simulator COMMAND simulator --count 2000)
set_tests_properties(simulator PROPERTIES LABELS simulator TIMEOUT 600)
foreach(part RANGE 3)
  math(EXPR from "${part} * 250000 + 1")
  add_test(NAME simulator_long_${part} COMMAND simulator --from ${from} --count 250000)
  set_tests_properties(simulator_long_${part} PROPERTIES LABELS "simulator;long" TIMEOUT 14400)
endforeach()

# planted_bug(NAME VERDICT [OPTION...]): a simulator with a bug, which it must report in these words.
function(planted_bug name verdict)
  add_executable(simulator_${name})
  target_link_libraries(simulator_${name} PRIVATE simulator_objects)
  target_compile_options(simulator_${name} PRIVATE -O0 -w)
  add_test(NAME simulator_catches_${name} COMMAND simulator_${name} --count 2000 ${ARGN})
  set_tests_properties(simulator_catches_${name} PROPERTIES
    LABELS simulator TIMEOUT 600 PASS_REGULAR_EXPRESSION "FAILED: seed [0-9]+: ${verdict}")
endfunction()

# plant(NAME FILE FIND PUT): that simulator links a changed copy of FILE in place of the real one.
function(plant name file find put)
  set(copy ${CMAKE_CURRENT_BINARY_DIR}/${name}/${file})
  add_custom_command(OUTPUT ${copy} DEPENDS ${PROJECT_SOURCE_DIR}/${file} plant.cmake VERBATIM
    COMMAND ${CMAKE_COMMAND} -DFROM=${PROJECT_SOURCE_DIR}/${file} -DTO=${copy} "-DFIND=${find}"
            "-DPUT=${put}" -P ${CMAKE_CURRENT_SOURCE_DIR}/plant.cmake)
  target_sources(simulator_${name} PRIVATE ${copy})
endfunction()

planted_bug(no_directory_sync ".* was published though .* is not durable")
plant(no_directory_sync tests/simulator/faulty_store.cpp "sync_folder_of(write.key)"
      "if (write.key.starts_with(\"log/\")) sync_folder_of(write.key)")

planted_bug(no_log_sync ".* is not durable")
plant(no_log_sync storage/run/log/log_cursor.cpp "store_->sync(\"log\")" "void()")

planted_bug(delete_before_retire ".* was deleted without its log entry")
plant(delete_before_retire storage/run/retention/collector.cpp "const bool logged = "
      "sweeper_.add(plan_.retire.front()), sweep(round)$<SEMICOLON> const bool logged = ")

planted_bug(no_fencing "a replaced owner")
plant(no_fencing storage/run/log/legality.cpp "state.claim->owner == owner" "true")

planted_bug(ignoring_pins ".* was retired while pinned")
plant(ignoring_pins storage/run/retention/plan.cpp "pin.id == id" "false")
plant(ignoring_pins storage/run/log/legality.cpp "pin.id != id" "true")

planted_bug(no_sharing ".* went to two evaluators")
plant(no_sharing storage/run/log/legality.cpp "return taken_by(evaluator, id) == nullptr &&" "return true ||")

planted_bug(no_renewal ".* was purged though the newest checkpoint needs it")
plant(no_renewal tests/simulator/faulty_store.cpp "object != nullptr && is_local()" "false")

planted_bug(trusting_free_numbers "(a job was told that|.* was deleted without|.* was told that|.* lost .* though no pin)"
            --count 20000 --failures 1)  # about one history in a thousand shows it
plant(trusting_free_numbers storage/run/log/log_cursor.cpp "if (!saw_end_lately()) find_gap_at_end()"
      "if (!opened_) find_gap_at_end()")

planted_bug(no_catching_up "a plan .* but this member stands at")
plant(no_catching_up coordinator/rendezvous_plans.cpp "seat.ready.position == furthest" "true")

planted_bug(joining_in_mid_step ".* does not hold the undisturbed state")
plant(joining_in_mid_step coordinator/rendezvous_plans.cpp "plan.at_step_end && !stops" "!stops")

planted_bug(forgetting_owners "generation .* was refused a run that its own job holds")
plant(forgetting_owners coordinator/rendezvous_plans.cpp "plan.succeeds = owners_"
      "if (!owners_.empty()) plan.succeeds = {owners_.back()}")

planted_bug(believing_the_master ".* was given up, though nothing had happened to it")
plant(believing_the_master coordinator/rendezvous_verdicts.cpp "accused.empty() || current_.lost_some"
      "accused.empty()")

planted_bug(zombie_claims "a regroup took the run from a later generation")
plant(zombie_claims storage/run/ownership/claim.cpp
      "std::ranges::find(earlier, state.claim->owner) == earlier.end()" "false")
