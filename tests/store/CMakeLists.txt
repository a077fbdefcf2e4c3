stepwell_unit_test(store stepwell_stores)

# The POSIX store's system calls pass through system_calls.cpp, which records and fails them.
target_sources(store_test PRIVATE system_calls.cpp)
foreach(call openat mkdirat pread pwrite fcntl fsync close linkat renameat statfs)
  target_link_options(store_test PRIVATE LINKER:--wrap=${call})
endforeach()
