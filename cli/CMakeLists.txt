file(GLOB cli_sources CONFIGURE_DEPENDS *.cc)
add_executable(tensorhaul_cli ${cli_sources})
set_target_properties(tensorhaul_cli PROPERTIES OUTPUT_NAME tensorhaul)
# Nothing here is hot, and CLI11 is slow to optimise.
target_compile_options(tensorhaul_cli PRIVATE -O1)
target_link_libraries(tensorhaul_cli PRIVATE tensorhaul_core CLI11::CLI11 fmt::fmt)
tensorhaul_warnings(tensorhaul_cli)
tensorhaul_compile_by_folder(tensorhaul_cli)

if(NOT SKBUILD)
  install(TARGETS tensorhaul_cli)
endif()
