# Puts into a wheel the licence texts of the libraries that it holds, in a folder for each.

set(licenses ${SKBUILD_METADATA_DIR}/licenses)

get_property(downloaded GLOBAL PROPERTY tensorhaul_downloaded)
foreach(name IN LISTS downloaded)
  file(GLOB texts "${downloads}/${name}/source/LICENSE*" "${downloads}/${name}/source/COPYING*")
  install(FILES ${texts} DESTINATION ${licenses}/${name})
endforeach()

execute_process(COMMAND "${Python_EXECUTABLE}" -c "from importlib.metadata import files; \
print(next(f for f in files('nanobind') if f.name == 'LICENSE').locate(), end='')"
  OUTPUT_VARIABLE text COMMAND_ERROR_IS_FATAL ANY)
install(FILES "${text}" DESTINATION ${licenses}/nanobind)

# nanobind includes this library, whose licence comes only as the first comment of each header.
file(READ "${NB_DIR}/ext/robin_map/include/tsl/robin_map.h" header)
string(FIND "${header}" "#ifndef" end)
string(SUBSTRING "${header}" 0 ${end} text)
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/robin-map/LICENSE "${text}")
install(DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/robin-map DESTINATION ${licenses})

# ./dev dist gathers those of the libraries that it supplies.
if(TENSORHAUL_BUNDLED_LICENSES)
  install(DIRECTORY "${TENSORHAUL_BUNDLED_LICENSES}/" DESTINATION ${licenses})
endif()
