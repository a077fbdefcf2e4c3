# The extension, and a package around it that PYTHONPATH=BUILD/python finds.
if(NOT Python_EXECUTABLE AND EXISTS ${PROJECT_SOURCE_DIR}/.venv/bin/python)
  set(Python_EXECUTABLE ${PROJECT_SOURCE_DIR}/.venv/bin/python)
endif()
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE no_nanobind ERROR_QUIET)
if(no_nanobind)
  message(FATAL_ERROR "${Python_EXECUTABLE} has no nanobind; run `pip install nanobind` for it")
endif()
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS binding/*.cpp)
# The domain keeps it apart from JAX's nanobind, which may throw with another C++ runtime.
nanobind_add_module(stepwell_python STABLE_ABI NB_DOMAIN stepwell NB_SUPPRESS_WARNINGS NOMINSIZE ${sources})
stepwell_unite(stepwell_python)
target_link_libraries(stepwell_python PRIVATE stepwell_worker stepwell_trials)
# Frameworks bring their own fmt, spdlog and Boost, and must not meet these.
file(CONFIGURE OUTPUT exports.map CONTENT "{ global: Py*; local: *; };\n")
target_link_options(stepwell_python PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map")

if(SKBUILD)
  install(TARGETS stepwell_python DESTINATION stepwell)
endif()

set(package ${PROJECT_BINARY_DIR}/python/stepwell)
set_target_properties(stepwell_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package})
file(GLOB files CONFIGURE_DEPENDS stepwell/*.py stepwell/*.pyi stepwell/py.typed)
# stepwell looks for its modules beside the extension.
foreach(module stepwell_mpi)
  if(TARGET ${module})
    list(APPEND files ${PROJECT_BINARY_DIR}/lib${module}.so)
  endif()
endforeach()
foreach(file ${files})
  get_filename_component(name ${file} NAME)
  file(CREATE_LINK ${file} ${package}/${name} SYMBOLIC)
endforeach()
