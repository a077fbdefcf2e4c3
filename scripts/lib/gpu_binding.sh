#!/usr/bin/env bash
# gpu_binding.sh PYTHON: in an unpacked bundle, compiles the package's extension for that
# interpreter, since an extension fits only one version of Python. Run it from the bundle's root.
set -euo pipefail
ask() { "$python" -c "import sysconfig; print(sysconfig.$1)"; }
python=$1
extension=build/python/stepwell/_core$(ask 'get_config_var("EXT_SUFFIX")')
if [[ -e $extension ]]; then exit; fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

nanobind=binding/nanobind
flags=(-std=c++20 -O1 -DNDEBUG -fPIC -fvisibility=hidden -fno-strict-aliasing -DFMT_HEADER_ONLY
  -Ibinding -Ibinding/include -I"$nanobind/include" -I"$nanobind/ext/robin_map/include"
  -I"$(ask 'get_path("include")')")
for source in "$nanobind/src/nb_combined.cpp" binding/python/binding/*.cpp; do
  printf '%s\0' "$source" -o "$work/${source##*/}.o"
done | xargs -0 -n 3 -P "$(nproc)" "${CXX:-c++}" "${flags[@]}" -c
# An RPATH, unlike a RUNPATH, also finds what libstepwell needs.
# shellcheck disable=SC2016 # $ORIGIN is the loader's
"${CXX:-c++}" -shared -o "$extension" "$work"/*.o programs/libstepwell.so.* \
  -Wl,--disable-new-dtags,-rpath,'$ORIGIN/../../../programs:$ORIGIN/../../../lib'
