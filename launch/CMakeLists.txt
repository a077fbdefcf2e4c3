stepwell_library(launch PUBLIC stepwell_worker)
