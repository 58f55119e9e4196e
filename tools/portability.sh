# The builds for other machines and other libraries. ./dev reads this file, and runs the functions.

# Unpacks the arm64 builds of our libraries into a folder, without changing the system's packages.
unpack_arm_libraries() {
  local folder=$1
  mkdir -p "$folder/lists/partial"
  local options=(-qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oAPT::Sandbox::User=root
    -oDir::State::Lists="$folder/lists" -oDir::State::Status=/dev/null -oDir::Cache="$folder")
  apt-get "${options[@]}" update
  local names='^(lib(hwy|simdjson|fmt|deflate|zstd|msgpack-cxx|gtest|gmock)([0-9]+|-dev)|zlib1g(-dev)?)$'
  (cd "$folder" && apt-get "${options[@]}" download "?name(\"$names\")")
  local package
  for package in "$folder"/*.deb; do dpkg -x "$package" "$folder"; done
  touch "$folder/unpacked"
}

# Arguments go to GoogleTest.
test_on_arm() {
  install_system_packages cmake ninja-build g++-aarch64-linux-gnu qemu-user
  local libraries=$root/build/arm/libraries
  [[ -e $libraries/unpacked ]] || unpack_arm_libraries "$libraries"
  cmake -G Ninja -B build/arm --log-level=WARNING -DCMAKE_SYSTEM_NAME=Linux \
    -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc \
    -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_FIND_ROOT_PATH="$libraries" \
    -DCMAKE_FIND_ROOT_PATH_MODE_{INCLUDE,LIBRARY,PACKAGE}=ONLY \
    -DCMAKE_CXX_FLAGS_RELEASE=-O1 -DTENSORHAUL_{CLI,LIBRARY,REMOTE}=OFF -DTENSORHAUL_{TESTS,WERROR}=ON
  cmake --build build/arm -j "$jobs" --target tensorhaul_tests -- -k 0
  qemu-aarch64 -L /usr/aarch64-linux-gnu build/arm/tests/cpp/tensorhaul_tests --gtest_brief=1 "$@"
}

need_micromamba() {
  command -v micromamba >/dev/null || { echo "This needs micromamba on PATH." >&2; exit 2; }
}

test_with_latest() {
  need_micromamba
  install_system_packages cmake ninja-build
  local prefix=$root/build/latest/prefix
  rm -rf build/latest
  micromamba create -q -y -p "$prefix" --override-channels -c conda-forge \
    clangxx libhwy simdjson fmt cli11 libdeflate zlib zstd msgpack-cxx gtest gmock \
    libcurl openssl pugixml
  cmake -G Ninja -B build/latest --log-level=WARNING -DCMAKE_PREFIX_PATH="$prefix" \
    -DCMAKE_C_COMPILER="$prefix/bin/clang" -DCMAKE_CXX_COMPILER="$prefix/bin/clang++" \
    -DCMAKE_CXX_FLAGS_RELEASE=-O0 -DTENSORHAUL_{TESTS,WERROR}=ON
  cmake --build build/latest -j "$jobs" -- -k 0
  build/latest/tests/cpp/tensorhaul_tests --gtest_brief=1
  build/latest/cli/tensorhaul verify samples/tiny-fp8
}

# The extension does not link libtorch, so the usual build serves. Arguments go to pytest.
test_with_oldest_torch() {
  need_micromamba
  build
  local torch python prefix
  torch=$(sed -n 's/^torch = \["torch>=\(.*\)"\]$/\1/p' pyproject.toml)
  python=$(python -c 'import sysconfig; print(sysconfig.get_python_version())')
  prefix=$root/build/oldest-$torch
  [[ -x $prefix/bin/python ]] ||
    micromamba create -q -y -p "$prefix" --override-channels -c conda-forge \
      "python=$python" "pytorch-cpu=$torch" pip
  "$prefix/bin/python" -m pip install -q -c requirements/test.txt \
    hypothesis ml_dtypes numpy pytest pytest-timeout safetensors
  "$prefix/bin/python" -m pytest -q -m "not full" \
    tests/python/{api/test_any_torch,api/test_api,formats/test_kept_files,formats/test_pickled_values}.py "$@"
}
