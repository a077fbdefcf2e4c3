# All that needs CUDA is a module of its own, so that programs start on hosts without it. It links
# only the runtime, and loads NCCL and cuBLAS when they are first used.
option(STEPWELL_CUDA "Build the CUDA back end if the CUDA Toolkit is found" ON)
if(STEPWELL_CUDA)
  find_package(CUDAToolkit 12 QUIET)
endif()
if(NOT STEPWELL_CUDA OR NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  message(STATUS "Building without the CUDA back end")
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # 90 includes PTX, which the driver compiles for later GPUs.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
enable_language(CUDA)

add_library(stepwell_cuda_kernels OBJECT kernels.cu)
target_include_directories(stepwell_cuda_kernels PRIVATE ${PROJECT_SOURCE_DIR})
# Without fused multiply-adds, the kernels round as their CPU versions do.
target_compile_options(stepwell_cuda_kernels PRIVATE --fmad=false
                       $<$<BOOL:${STEPWELL_WERROR}>:-Werror=all-warnings>)
set_target_properties(stepwell_cuda_kernels PROPERTIES
  CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden CUDA_RUNTIME_LIBRARY None)

add_library(stepwell_cuda MODULE runtime.cpp blas.cpp $<TARGET_OBJECTS:stepwell_cuda_kernels>)
target_link_libraries(stepwell_cuda PRIVATE stepwell_options CUDA::cudart ${CMAKE_DL_LIBS})
target_compile_definitions(stepwell_cuda PRIVATE STEPWELL_VERSION="${PROJECT_VERSION}")
set_target_properties(stepwell_cuda PROPERTIES
  CXX_VISIBILITY_PRESET hidden CUDA_RUNTIME_LIBRARY None LINKER_LANGUAGE CXX)
add_dependencies(stepwell_device stepwell_cuda)

find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV NCCL_HOME PATH_SUFFIXES include)
if(NCCL_INCLUDE_DIR)
  target_sources(stepwell_cuda PRIVATE nccl.cpp)
  target_include_directories(stepwell_cuda SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_compile_definitions(stepwell_cuda PRIVATE STEPWELL_NCCL)
else()
  message(WARNING "nccl.h was not found, so jobs on several GPUs will need `transport: mpi`")
endif()
stepwell_unite(stepwell_cuda)
