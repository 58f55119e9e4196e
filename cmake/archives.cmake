# The pinned source archives, and how to get them. Run as a script, it gathers them all for a mirror:
#   cmake -DFOLDER=archives -P cmake/archives.cmake

cmake_policy(VERSION 3.22)

# A pin may be replaced with -DTENSORHAUL_<name>_SHA256, for an archive that somebody has repacked.
macro(tensorhaul_pin name version url sha256)
  list(APPEND tensorhaul_pinned ${name})
  set(tensorhaul_${name}_file ${name}-${version}.tar.gz)
  set(tensorhaul_${name}_url ${url})
  if(NOT DEFINED TENSORHAUL_${name}_SHA256)
    set(TENSORHAUL_${name}_SHA256 ${sha256})
  endif()
endmacro()

# Each URL and its hash are those in conda-forge's recipe for the release.
tensorhaul_pin(cli11 2.4.2 https://github.com/CLIUtils/CLI11/archive/v2.4.2.tar.gz
  f2d893a65c3b1324c50d4e682c0cdc021dd0477ae2c048544f39eed6654b699a)
tensorhaul_pin(fmt 10.2.1 https://github.com/fmtlib/fmt/archive/10.2.1.tar.gz
  1250e4cc58bf06ee631567523f48848dc4596133e163f02615c97f78bab6c811)
tensorhaul_pin(googletest 1.16.0 https://github.com/google/googletest/archive/refs/tags/v1.16.0.tar.gz
  78c676fc63881529bf97bf9d45948d905a66833fbfa5318ea2cd7478cb98f399)
tensorhaul_pin(highway 1.2.0 https://github.com/google/highway/archive/refs/tags/1.2.0.tar.gz
  7e0be78b8318e8bdbf6fa545d2ecb4c90f947df03f7aadc42c1967f019e63343)
tensorhaul_pin(libdeflate 1.23 https://github.com/ebiggers/libdeflate/archive/v1.23.tar.gz
  1ab18349b9fb0ce8a0ca4116bded725be7dcbfa709e19f6f983d99df1fb8b25f)
tensorhaul_pin(msgpack 7.0.0 https://github.com/msgpack/msgpack-c/archive/cpp-7.0.0.tar.gz
  070881ebea9208cf7e731fd5a46a11404025b2f260ab9527e32dfcb7c689fbfc)
tensorhaul_pin(simdjson 3.12.3 https://github.com/simdjson/simdjson/archive/v3.12.3.tar.gz
  d0af071f2f4187d8b26b556e83ef832b634bd5feb4e2f537b9dabbd334d4e334)
tensorhaul_pin(zlib 1.3.1 https://gnupg.org/ftp/gcrypt/zlib/zlib-1.3.1.tar.gz
  9a93b2b7dfdac77ceba5a558a580e74667dd6fede4585b91eefb60f03b72df23)
tensorhaul_pin(zstd 1.5.7 https://github.com/facebook/zstd/archive/v1.5.7.tar.gz
  37d7284556b20954e56e1ca85b80226768902e2edabd3b649e9e72c0c9012ee3)

# Puts a library's archive into `folder`, or stops. Only a file with the pinned hash gets its name.
function(tensorhaul_fetch name folder)
  set(file ${tensorhaul_${name}_file})
  set(mirror "${TENSORHAUL_ARCHIVES}")
  if(mirror STREQUAL "")
    set(mirror "$ENV{TENSORHAUL_ARCHIVES}")
  endif()
  string(REGEX REPLACE "(.)/$" "\\1" mirror "${mirror}")
  set(origin "${mirror}/${file}")
  if(mirror STREQUAL "")
    set(origin ${tensorhaul_${name}_url})
  endif()
  # A mirror's URL may hold a password.
  string(REGEX REPLACE "://[^/]*@" "://" shown "${origin}")
  message(STATUS "Getting ${name} from ${shown}")

  set(partial "${folder}/${file}.partial")
  file(MAKE_DIRECTORY "${folder}")
  set(failure "")
  if(origin MATCHES "^[a-z]+://")
    file(DOWNLOAD "${origin}" "${partial}" STATUS status TLS_VERIFY ON INACTIVITY_TIMEOUT 30)
    list(POP_FRONT status code)
    if(NOT code EQUAL 0)
      set(failure "${status}")
    endif()
  elseif(NOT IS_ABSOLUTE "${origin}")
    # pip builds in a folder of its own.
    set(failure "TENSORHAUL_ARCHIVES must be an absolute path or a URL")
  elseif(NOT EXISTS "${origin}")
    set(failure "there is no such file")
  else()
    file(COPY_FILE "${origin}" "${partial}")
  endif()
  if(NOT failure STREQUAL "")
    file(REMOVE "${partial}")
    message(FATAL_ERROR "Cannot get ${name} from ${shown}: ${failure}.\n"
      "Save ${tensorhaul_${name}_url} as ${file} in a folder or on a mirror, and name that in "
      "TENSORHAUL_ARCHIVES. On Debian or Ubuntu, you can install the libraries instead:\n"
      "  sudo apt-get install libhwy-dev libsimdjson-dev libfmt-dev libcli11-dev libdeflate-dev "
      "zlib1g-dev libzstd-dev libmsgpack-cxx-dev libgtest-dev libgmock-dev")
  endif()

  file(SHA256 "${partial}" actual)
  string(TOLOWER "${TENSORHAUL_${name}_SHA256}" expected)
  if(NOT actual STREQUAL expected)
    file(REMOVE "${partial}")
    message(FATAL_ERROR "${shown} is not the pinned archive of ${name}.\n"
      "  expected SHA-256: ${expected}\n  actual SHA-256:   ${actual}")
  endif()
  file(RENAME "${partial}" "${folder}/${file}")
endfunction()

# Leaves a library's pinned sources in `root`/source, and owns all of `root`. The stamp is written
# last, so whatever an interrupted attempt or another pin has left is replaced.
function(tensorhaul_unpack name root)
  set(stamp "${root}/unpacked-${TENSORHAUL_${name}_SHA256}")
  if(EXISTS "${stamp}" AND EXISTS "${root}/source")
    return()
  endif()
  file(REMOVE_RECURSE "${root}")
  tensorhaul_fetch(${name} "${root}")
  file(ARCHIVE_EXTRACT INPUT "${root}/${tensorhaul_${name}_file}" DESTINATION "${root}/unpacking")
  file(GLOB top "${root}/unpacking/*")
  file(RENAME "${top}" "${root}/source")
  file(TOUCH "${stamp}")
endfunction()

if(CMAKE_SCRIPT_MODE_FILE STREQUAL CMAKE_CURRENT_LIST_FILE)
  if("${FOLDER}" STREQUAL "")
    message(FATAL_ERROR "Usage: cmake -DFOLDER=archives -P cmake/archives.cmake")
  endif()
  foreach(name IN LISTS tensorhaul_pinned)
    tensorhaul_fetch(${name} "${FOLDER}")
  endforeach()
endif()
