cmake_minimum_required(VERSION 3.22)
project(tensorhaul VERSION 0.1.0 LANGUAGES C CXX)

option(TENSORHAUL_CLI "Build the tensorhaul program" ON)
option(TENSORHAUL_LIBRARY "Build and install the shared library" ON)
option(TENSORHAUL_PYTHON "Build the Python extension" OFF)
option(TENSORHAUL_REMOTE "Read and write URLs, if libcurl, OpenSSL and pugixml are installed" ON)
option(TENSORHAUL_SYSTEM_LIBRARIES "Prefer installed libraries to the pinned releases" ON)
option(TENSORHAUL_TESTS "Build the C++ tests" OFF)
option(TENSORHAUL_FUZZ "Link the fuzzers with libFuzzer; needs clang and TENSORHAUL_TESTS" OFF)
option(TENSORHAUL_UNITY "Compile the files of each folder as one unit" ON)
option(TENSORHAUL_WERROR "Treat compiler warnings as errors" OFF)
set(TENSORHAUL_ARCHIVES "" CACHE STRING "A folder or URL that holds the pinned releases' archives")

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

if(TENSORHAUL_PYTHON AND NOT TENSORHAUL_CLI)
  message(FATAL_ERROR "The Python package carries the program, so it needs TENSORHAUL_CLI")
endif()

include(GNUInstallDirs)
include(cmake/dependencies.cmake)

function(tensorhaul_warnings target)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wshadow
    $<$<BOOL:${TENSORHAUL_WERROR}>:-Werror>
    # g++ 12 reports impossible overlaps inside std::string (its bug 105329).
    $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>
    # It takes a source file that is compiled with others for a header.
    $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>
    # clang reports that libstdc++ 12's own stable_sort calls a deprecated function.
    $<$<CXX_COMPILER_ID:Clang>:-Wno-deprecated-declarations>)
endfunction()

# Compiles the files of each folder as one unit, so that each header is parsed once. The names that
# they keep to themselves must differ.
function(tensorhaul_compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${TENSORHAUL_UNITY} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE relative)
    cmake_path(GET relative PARENT_PATH folder)
    string(MAKE_C_IDENTIFIER ${folder} group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# The program and the extension link the core statically, so that each stands alone.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/*.cc)
if(NOT tensorhaul_has_remote)
  list(FILTER core_sources EXCLUDE REGEX "/src/io/remote/")
endif()
add_library(tensorhaul_core STATIC ${core_sources})
target_include_directories(tensorhaul_core PUBLIC include PRIVATE src)
target_compile_definitions(tensorhaul_core PRIVATE TENSORHAUL_VERSION="${PROJECT_VERSION}"
  $<$<NOT:$<BOOL:${tensorhaul_has_remote}>>:TENSORHAUL_NO_REMOTE>)
# A fused multiply-add rounds once where the references round twice.
target_compile_options(tensorhaul_core PRIVATE -ffp-contract=off)
target_link_libraries(tensorhaul_core PRIVATE ${tensorhaul_dependencies})
tensorhaul_warnings(tensorhaul_core)
tensorhaul_compile_by_folder(tensorhaul_core)
# Highway includes this file again for each instruction set.
set_source_files_properties(src/kernels/simd.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

if(TENSORHAUL_LIBRARY)
  include(cmake/library.cmake)
endif()
if(TENSORHAUL_CLI)
  add_subdirectory(cli)
endif()
if(TENSORHAUL_PYTHON)
  add_subdirectory(python)
endif()
if(TENSORHAUL_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
