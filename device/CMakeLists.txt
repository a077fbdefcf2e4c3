# Nothing of NVIDIA's is needed to build this: its libraries are loaded when a GPU is asked for, and
# the kernels are text that the driver compiles.
stepwell_library(device PUBLIC stepwell_base PRIVATE ${CMAKE_DL_LIBS})

file(READ kernels.ptx ptx)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS kernels.ptx)
file(CONFIGURE OUTPUT device/kernels.ptx.inc CONTENT "R\"ptx(@ptx@)ptx\"\n" @ONLY)
target_include_directories(stepwell_device PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
