# scikit-build-core asks for the stable ABI from Python 3.12 on. Without it, STABLE_ABI is ignored.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS binding/*.cc)
nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS NB_DOMAIN tensorhaul ${binding_sources})
target_link_libraries(_core PRIVATE tensorhaul_core)
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
tensorhaul_warnings(_core)
tensorhaul_compile_by_folder(_core)

nanobind_add_stub(_core_stub MODULE _core OUTPUT _core.pyi
  PYTHON_PATH ${CMAKE_CURRENT_BINARY_DIR} DEPENDS _core)

if(SKBUILD)
  install(TARGETS _core DESTINATION tensorhaul)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_core.pyi DESTINATION tensorhaul)
  # Inside the package, it finds the wheel's libraries wherever pip puts them.
  install(TARGETS tensorhaul_cli DESTINATION tensorhaul/_bin)
  include(${PROJECT_SOURCE_DIR}/cmake/licenses.cmake)
else()
  # Makes the package importable from the source tree.
  add_custom_target(python_package ALL COMMENT "Linking the extension into the source tree"
    COMMAND ${CMAKE_COMMAND} -E create_symlink $<TARGET_FILE:_core>
      ${CMAKE_CURRENT_SOURCE_DIR}/tensorhaul/$<TARGET_FILE_NAME:_core>
    COMMAND ${CMAKE_COMMAND} -E make_directory ${CMAKE_CURRENT_SOURCE_DIR}/tensorhaul/_bin
    COMMAND ${CMAKE_COMMAND} -E create_symlink $<TARGET_FILE:tensorhaul_cli>
      ${CMAKE_CURRENT_SOURCE_DIR}/tensorhaul/_bin/tensorhaul
    COMMAND ${CMAKE_COMMAND} -E copy_if_different _core.pyi ${CMAKE_CURRENT_SOURCE_DIR}/tensorhaul)
  add_dependencies(python_package _core_stub)
endif()
