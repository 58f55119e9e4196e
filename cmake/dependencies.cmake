# Each library comes from the system, else from a pinned release.

set(tensorhaul_install_hint "sudo apt-get install libhwy-dev libsimdjson-dev libfmt-dev \
libcli11-dev libdeflate-dev zlib1g-dev libzstd-dev libmsgpack-cxx-dev libgtest-dev libgmock-dev")

# Downloads a release and adds it to the build as static libraries, with the given KEY=VALUE options.
function(tensorhaul_download name url)
  cmake_parse_arguments(arg "" "SUBDIR" "OPTIONS" ${ARGN})
  set(root "${CMAKE_BINARY_DIR}/downloads/${name}")
  if(NOT EXISTS "${root}/source")
    message(STATUS "${name} is not installed; downloading ${url}")
    file(DOWNLOAD "${url}" "${root}/archive.tar.gz" STATUS status TLS_VERIFY ON INACTIVITY_TIMEOUT 30)
    list(GET status 0 code)
    if(NOT code EQUAL 0)
      message(FATAL_ERROR "${name} is not installed, and ${url} could not be downloaded.\n"
        "On Debian or Ubuntu, install all of tensorhaul's libraries with:\n  ${tensorhaul_install_hint}")
    endif()
    file(ARCHIVE_EXTRACT INPUT "${root}/archive.tar.gz" DESTINATION "${root}/unpacked")
    file(GLOB top "${root}/unpacked/*")
    file(RENAME "${top}" "${root}/source")
  endif()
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
  find_path(${name}_HEADERS ${header})
  find_library(${name}_LIBRARY ${name})
  if(${name}_HEADERS AND ${name}_LIBRARY)
    tensorhaul_wrap(${name} "${${name}_LIBRARY}" "${${name}_HEADERS}")
  endif()
endfunction()

set(github "https://github.com")
set(downloads "${CMAKE_BINARY_DIR}/downloads")

find_package(Threads REQUIRED)

find_package(hwy 1.0.3 CONFIG QUIET)
if(NOT hwy_FOUND)
  tensorhaul_download(highway ${github}/google/highway/archive/refs/tags/1.2.0.tar.gz OPTIONS
    HWY_ENABLE_CONTRIB=OFF HWY_ENABLE_EXAMPLES=OFF HWY_ENABLE_INSTALL=OFF HWY_ENABLE_TESTS=OFF)
  tensorhaul_wrap(hwy hwy "${downloads}/highway/source")
else()
  tensorhaul_wrap(hwy hwy::hwy)
endif()

find_package(simdjson CONFIG QUIET)
if(NOT simdjson_FOUND OR simdjson_VERSION VERSION_LESS 3.0)
  tensorhaul_download(simdjson ${github}/simdjson/simdjson/archive/refs/tags/v3.10.1.tar.gz)
  tensorhaul_wrap(simdjson simdjson "${downloads}/simdjson/source/include")
else()
  tensorhaul_wrap(simdjson simdjson::simdjson)
endif()

find_package(fmt 8 CONFIG QUIET)
if(NOT fmt_FOUND)
  tensorhaul_download(fmt ${github}/fmtlib/fmt/archive/refs/tags/10.2.1.tar.gz)
elseif(fmt_VERSION VERSION_GREATER_EQUAL 11)
  # We include fmt/core.h, which compiles much faster; in newer releases it lacks fmt::format.
  target_compile_options(fmt::fmt INTERFACE "SHELL:-include fmt/format.h")
endif()

tensorhaul_find_c_library(deflate libdeflate.h)
if(NOT TARGET tensorhaul::deflate)
  tensorhaul_download(libdeflate ${github}/ebiggers/libdeflate/archive/refs/tags/v1.22.tar.gz
    OPTIONS LIBDEFLATE_BUILD_SHARED_LIB=OFF LIBDEFLATE_BUILD_GZIP=OFF)
  tensorhaul_wrap(deflate libdeflate_static)
endif()

tensorhaul_find_c_library(z zlib.h)
if(NOT TARGET tensorhaul::z)
  tensorhaul_download(zlib ${github}/madler/zlib/archive/refs/tags/v1.3.1.tar.gz
    OPTIONS ZLIB_BUILD_EXAMPLES=OFF)
  tensorhaul_wrap(z zlibstatic "${downloads}/zlib/source" "${downloads}/zlib/build")
endif()

tensorhaul_find_c_library(zstd zstd.h)
if(NOT TARGET tensorhaul::zstd)
  tensorhaul_download(zstd ${github}/facebook/zstd/archive/refs/tags/v1.5.6.tar.gz
    SUBDIR build/cmake OPTIONS ZSTD_BUILD_PROGRAMS=OFF ZSTD_BUILD_SHARED=OFF ZSTD_BUILD_TESTS=OFF)
  tensorhaul_wrap(zstd libzstd_static "${downloads}/zstd/source/lib")
endif()

# Only headers, and its CMake package changed its name between releases.
find_path(msgpack_HEADERS msgpack/null_visitor.hpp)
if(msgpack_HEADERS)
  tensorhaul_wrap(msgpack "" "${msgpack_HEADERS}")
else()
  tensorhaul_download(msgpack ${github}/msgpack/msgpack-c/archive/refs/tags/cpp-6.1.1.tar.gz
    OPTIONS MSGPACK_USE_BOOST=OFF MSGPACK_BUILD_DOCS=OFF)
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
  find_package(CLI11 2 CONFIG QUIET)
  if(NOT CLI11_FOUND)
    tensorhaul_download(CLI11 ${github}/CLIUtils/CLI11/archive/refs/tags/v2.4.2.tar.gz)
  endif()
endif()

if(TENSORHAUL_TESTS)
  find_package(GTest CONFIG QUIET)
  if(NOT TARGET GTest::gmock)
    tensorhaul_download(googletest ${github}/google/googletest/archive/refs/tags/v1.15.2.tar.gz
      OPTIONS INSTALL_GTEST=OFF)
  endif()
endif()
