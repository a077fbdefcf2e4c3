# oneDNN's own CMake package needs OpenCL's headers, which nothing here uses.
find_path(DNNL_INCLUDE_DIR oneapi/dnnl/dnnl.h REQUIRED)
find_library(DNNL_LIBRARY dnnl REQUIRED)
find_path(DEFLATE_INCLUDE_DIR libdeflate.h REQUIRED)
find_library(DEFLATE_LIBRARY deflate REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)

# gomp is the OpenMP runtime that oneDNN takes its threads from, whichever compiler builds stepwell.
add_library(stepwell_onednn INTERFACE)
target_include_directories(stepwell_onednn SYSTEM INTERFACE ${DNNL_INCLUDE_DIR})
target_link_libraries(stepwell_onednn INTERFACE ${DNNL_LIBRARY} gomp)

stepwell_library(models PRIVATE stepwell_worker stepwell_onednn ${DEFLATE_LIBRARY} ${XXHASH_LIBRARY})
target_include_directories(stepwell_models SYSTEM PRIVATE ${DEFLATE_INCLUDE_DIR} ${XXHASH_INCLUDE_DIR})
set_source_files_properties(kernels.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-math-errno;-fno-trapping-math")
