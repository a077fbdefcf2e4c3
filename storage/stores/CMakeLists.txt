# Before 7.87, libcurl could raise SIGPIPE inside OpenSSL.
find_package(CURL 7.87 REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(pugixml REQUIRED)

stepwell_library(stores PUBLIC stepwell_base
                        PRIVATE Boost::headers CURL::libcurl OpenSSL::Crypto pugixml::pugixml)
