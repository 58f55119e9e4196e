# Each library comes from the system, else from a pinned release.

include(${CMAKE_CURRENT_LIST_DIR}/archives.cmake)
set(downloads "${CMAKE_BINARY_DIR}/downloads")

# Adds a pinned release to the build as static libraries, with the given KEY=VALUE options.
function(tensorhaul_download name)
  cmake_parse_arguments(arg "" "SUBDIR" "OPTIONS" ${ARGN})
  set(root "${downloads}/${name}")
  tensorhaul_unpack(${name} "${root}")
  set_property(GLOBAL APPEND PROPERTY tensorhaul_downloaded ${name})
  set(BUILD_SHARED_LIBS OFF)
  set(BUILD_TESTING OFF)
  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
  set(CMAKE_POLICY_VERSION_MINIMUM 3.5)
  foreach(option IN LISTS arg_OPTIONS)
    string(REPLACE "=" ";" pair "${option}")
    set(${pair})
  endforeach()
  add_subdirectory("${root}/source/${arg_SUBDIR}" "${root}/build" EXCLUDE_FROM_ALL)
endfunction()

# Declares tensorhaul::<name> for a library that is built here, with its headers as system ones.
function(tensorhaul_wrap name library)
  add_library(tensorhaul::${name} INTERFACE IMPORTED GLOBAL)
  target_link_libraries(tensorhaul::${name} INTERFACE ${library})
  target_include_directories(tensorhaul::${name} INTERFACE ${ARGN})
endfunction()

# For C libraries whose CMake packages differ between distributions.
function(tensorhaul_find_c_library name header)
  if(NOT TENSORHAUL_SYSTEM_LIBRARIES)
    return()
  endif()
  find_path(${name}_HEADERS ${header})
  find_library(${name}_LIBRARY ${name})
  if(${name}_HEADERS AND ${name}_LIBRARY)
    tensorhaul_wrap(${name} "${${name}_LIBRARY}" "${${name}_HEADERS}")
  endif()
endfunction()

macro(tensorhaul_find_package)
  if(TENSORHAUL_SYSTEM_LIBRARIES)
    find_package(${ARGN} CONFIG QUIET)
  endif()
endmacro()

find_package(Threads REQUIRED)

tensorhaul_find_package(hwy 1.0.3)
if(NOT hwy_FOUND)
  tensorhaul_download(highway OPTIONS
    HWY_ENABLE_CONTRIB=OFF HWY_ENABLE_EXAMPLES=OFF HWY_ENABLE_INSTALL=OFF HWY_ENABLE_TESTS=OFF)
  tensorhaul_wrap(hwy hwy "${downloads}/highway/source")
else()
  tensorhaul_wrap(hwy hwy::hwy)
endif()

tensorhaul_find_package(simdjson)
if(NOT simdjson_FOUND OR simdjson_VERSION VERSION_LESS 3.0)
  tensorhaul_download(simdjson)
  tensorhaul_wrap(simdjson simdjson "${downloads}/simdjson/source/include")
else()
  tensorhaul_wrap(simdjson simdjson::simdjson)
endif()

tensorhaul_find_package(fmt 8)
if(NOT fmt_FOUND)
  tensorhaul_download(fmt)
elseif(fmt_VERSION VERSION_GREATER_EQUAL 11)
  # We include fmt/core.h, which compiles much faster; in newer releases it lacks fmt::format.
  target_compile_options(fmt::fmt INTERFACE "SHELL:-include fmt/format.h")
endif()

tensorhaul_find_c_library(deflate libdeflate.h)
if(NOT TARGET tensorhaul::deflate)
  tensorhaul_download(libdeflate
    OPTIONS LIBDEFLATE_BUILD_SHARED_LIB=OFF LIBDEFLATE_BUILD_GZIP=OFF)
  tensorhaul_wrap(deflate libdeflate_static)
endif()

tensorhaul_find_c_library(z zlib.h)
if(NOT TARGET tensorhaul::z)
  tensorhaul_download(zlib OPTIONS ZLIB_BUILD_EXAMPLES=OFF)
  tensorhaul_wrap(z zlibstatic "${downloads}/zlib/source" "${downloads}/zlib/build")
endif()

tensorhaul_find_c_library(zstd zstd.h)
if(NOT TARGET tensorhaul::zstd)
  tensorhaul_download(zstd
    SUBDIR build/cmake OPTIONS ZSTD_BUILD_PROGRAMS=OFF ZSTD_BUILD_SHARED=OFF ZSTD_BUILD_TESTS=OFF)
  tensorhaul_wrap(zstd libzstd_static "${downloads}/zstd/source/lib")
endif()

# Only headers, and its CMake package changed its name between releases.
find_path(msgpack_HEADERS msgpack/null_visitor.hpp)
if(TENSORHAUL_SYSTEM_LIBRARIES AND msgpack_HEADERS)
  tensorhaul_wrap(msgpack "" "${msgpack_HEADERS}")
else()
  tensorhaul_download(msgpack OPTIONS MSGPACK_USE_BOOST=OFF MSGPACK_BUILD_DOCS=OFF)
  tensorhaul_wrap(msgpack "" "${downloads}/msgpack/source/include")
endif()

set(tensorhaul_dependencies Threads::Threads fmt::fmt tensorhaul::hwy tensorhaul::simdjson
  tensorhaul::deflate tensorhaul::z tensorhaul::zstd tensorhaul::msgpack)

# These get security updates, so they come only from the system.
if(TENSORHAUL_REMOTE)
  find_package(CURL 7.80 QUIET)
  find_package(OpenSSL QUIET COMPONENTS Crypto)
  find_package(pugixml 1.11 CONFIG QUIET)
  if(CURL_FOUND AND OpenSSL_FOUND AND pugixml_FOUND)
    set(tensorhaul_has_remote ON)
    list(APPEND tensorhaul_dependencies CURL::libcurl OpenSSL::Crypto pugixml::pugixml)
  else()
    message(WARNING "This build will refuse URLs. On Debian or Ubuntu, their libraries come with:\n"
      "  sudo apt-get install libcurl4-openssl-dev libssl-dev libpugixml-dev")
  endif()
endif()

if(TENSORHAUL_CLI)
  tensorhaul_find_package(CLI11 2)
  if(NOT CLI11_FOUND)
    tensorhaul_download(cli11)
  endif()
endif()

if(TENSORHAUL_TESTS)
  tensorhaul_find_package(GTest)
  if(NOT TARGET GTest::gmock)
    tensorhaul_download(googletest OPTIONS INSTALL_GTEST=OFF)
  endif()
endif()
