stepwell_library(device EXCLUDE module PUBLIC stepwell_base PRIVATE ${CMAKE_DL_LIBS})
add_subdirectory(module)
