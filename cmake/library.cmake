# The installed shared library, and the package that find_package(tensorhaul) finds.
include(CMakePackageConfigHelpers)

add_library(tensorhaul SHARED $<TARGET_OBJECTS:tensorhaul_core>)
add_library(tensorhaul::tensorhaul ALIAS tensorhaul)
set_target_properties(tensorhaul PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
# The pool's idle threads wait inside the library's code, so dlclose must not unmap it.
target_link_options(tensorhaul PRIVATE LINKER:-z,nodelete)
target_compile_features(tensorhaul PUBLIC cxx_std_20)
target_include_directories(tensorhaul PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(tensorhaul PRIVATE ${tensorhaul_dependencies})

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tensorhaul)
install(TARGETS tensorhaul EXPORT tensorhaul)
install(DIRECTORY include/tensorhaul TYPE INCLUDE PATTERN internal EXCLUDE)
install(EXPORT tensorhaul NAMESPACE tensorhaul:: FILE tensorhaul-config.cmake
  DESTINATION ${package_folder})
write_basic_package_version_file(tensorhaul-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/tensorhaul-config-version.cmake DESTINATION ${package_folder})
