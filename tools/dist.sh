# Makes the sdist and the wheels. ./dev reads this file, and runs `dist`.

# The wheel for the last of these has the stable ABI, and so serves every later Python too.
wheel_pythons=(3.10 3.11 3.12)

# conda-forge's Highway needs a newer libgcc than manylinux_2_28 has, so that is built from its pinned
# archive. Its libcurl after 8.20 brings in ICU, which needs a newer libstdc++.
wheel_libraries=(simdjson fmt cli11 libdeflate zlib zstd msgpack-cxx libcurl=8.20 openssl pugixml)

make_prefix() {
  local prefix=$1
  shift
  micromamba create -q -y -p "$prefix" --override-channels -c conda-forge "$@"
}

# Each conda package has its licence texts in the package cache, and not in the prefix.
gather_licenses() {
  local prefix=$1 folder=$2 name cached
  rm -rf "$folder"
  mkdir -p "$folder"
  jq -r '[.name, .extracted_package_dir] | @tsv' "$prefix"/conda-meta/*.json |
    while IFS=$'\t' read -r name cached; do
      [[ ! -d $cached/info/licenses ]] || cp -r "$cached/info/licenses" "$folder/$name"
    done
}

# The compiler targets glibc 2.28. Its libstdc++ is newer than that of such a system, so it is linked
# statically, as is the part of libgcc that converts half-precision numbers.
build_wheel() {
  local work=$1 python=$2 sdist=$3
  local host=$work/compiler/bin/$(uname -m)-conda-linux-gnu
  rm -rf "$work/source"
  mkdir "$work/source"
  tar -xf "$sdist" -C "$work/source" --strip-components=1
  make_prefix "$work/python-$python" "python=$python" pip
  CC=$host-gcc CXX=$host-g++ CMAKE_CXX_COMPILER_LAUNCHER=ccache CCACHE_BASEDIR=$work \
    LDFLAGS="-static-libstdc++ -Wl,-rpath-link,$work/libraries/lib" \
    CMAKE_PREFIX_PATH=$work/libraries LD_LIBRARY_PATH=$work/libraries/lib \
    "$work/python-$python/bin/python" -m pip wheel -q --no-deps -w "$work/raw" "$work/source" \
    -Cbuild-dir=build -Ccmake.define.CMAKE_DISABLE_FIND_PACKAGE_hwy=ON \
    -Ccmake.define.CMAKE_CXX_STANDARD_LIBRARIES=-lgcc \
    -Ccmake.define.TENSORHAUL_BUNDLED_LICENSES="$work/licenses"
}

dist() {
  need_micromamba
  install_system_packages cmake ninja-build ccache jq python3 python3-venv
  install_python_packages dist
  local folder=${1:-dist} work=$root/build/dist python
  export PATH=$venv/bin:$PATH
  rm -rf "$work"
  make_prefix "$work/compiler" "gxx_impl_linux-$(uname -m | sed s/x86_//)=13" \
    "sysroot_linux-$(uname -m | sed s/x86_//)=2.28"
  make_prefix "$work/libraries" "${wheel_libraries[@]}"
  gather_licenses "$work/libraries" "$work/licenses"
  python -m build --sdist --outdir "$work/raw"
  for python in "${wheel_pythons[@]}"; do build_wheel "$work" "$python" "$work"/raw/*.tar.gz; done
  LD_LIBRARY_PATH=$work/libraries/lib auditwheel repair --only-plat \
    --plat "manylinux_2_28_$(uname -m)" --wheel-dir "$folder" "$work"/raw/*.whl
  abi3audit --strict "$folder"/*-abi3-*.whl
  cp "$work"/raw/*.tar.gz "$folder"
}
