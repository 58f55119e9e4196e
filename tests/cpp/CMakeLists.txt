file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cc)
add_executable(tensorhaul_tests ${test_sources})
target_include_directories(tensorhaul_tests PRIVATE . ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(tensorhaul_tests PRIVATE TENSORHAUL_ROOT="${PROJECT_SOURCE_DIR}")
# Optimising test bodies costs more time than it saves.
target_compile_options(tensorhaul_tests PRIVATE -O0 -ffp-contract=off)
target_link_libraries(tensorhaul_tests PRIVATE
  tensorhaul_core ${tensorhaul_dependencies} GTest::gmock GTest::gtest_main)
tensorhaul_warnings(tensorhaul_tests)
tensorhaul_compile_by_folder(tensorhaul_tests)
add_test(NAME tensorhaul_tests COMMAND tensorhaul_tests)

if(TARGET tensorhaul)
  # Built here too, so that it is linted and shows that the shared library exports enough.
  add_executable(read_shard ${PROJECT_SOURCE_DIR}/examples/cpp/read_shard.cc)
  target_link_libraries(read_shard PRIVATE tensorhaul::tensorhaul)
  tensorhaul_warnings(read_shard)
endif()

add_subdirectory(${PROJECT_SOURCE_DIR}/fuzz ${PROJECT_BINARY_DIR}/fuzz)
