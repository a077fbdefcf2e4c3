#!/usr/bin/env bash
# gpu_bundle.sh FILE: packs what scripts/test-gpu runs, with Open MPI, pytest and every library but
# NVIDIA's. Run it from the project's root, after the build.
set -euo pipefail
file=$1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/stepwell-gpu
mkdir -p "$root"/{build/python,binding/include,programs,lib,glibc,python,mpi/lib,mpi/share,none}

cp -r --parents scripts/test-gpu scripts/lib/{packages,gpu_binding}.sh bench/*.py \
  tests/e2e/{conftest.py,pytest.ini,test_{gpu*,lightning}.py,scripts,support} tests/gpu/*.sh \
  tests/transport/mpirun.sh "$root"
# These tests use no bucket, and its fixtures need more packages.
mkdir "$root/tests/e2e/cloud"
touch "$root"/tests/e2e/cloud/{__init__,fixtures}.py
packages=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
cp -r "$packages"/{pytest,_pytest,py.py,pluggy,iniconfig,packaging,pygments,safetensors} "$root/python"

# The package, and the sources of its extension for gpu_binding.sh.
cp -r python/stepwell "$root/build/python"
cp -r --parents include python/binding "$root/binding"
find base coordinator device storage tools transport worker -name '*.h' \
  -exec cp --parents -t "$root/binding" {} +
cp -r "$(pkg-config --variable=includedir fmt)"/{fmt,nlohmann} "$root/binding/include"
cp -r "$packages/nanobind" "$root/binding"
find "$root" -name __pycache__ -prune -exec rm -r {} +

programs=(stepwell gpu_test transport_suite gpu_bench)
for name in "${programs[@]}" libstepwell_mpi.so "$(readlink build/libstepwell.so)"; do
  strip -o "$root/programs/$name" "build/$name"
done
cp -a build/stand_in "$root/build"
cp -L "$(command -v mpirun)" "$root/programs/mpirun"

# Open MPI's plug-ins, but for those of network cards, which one host does not need.
mpi_path() { ompi_info --parsable --path "$1" | cut -d: -f3; }
cp -L "$(mpi_path pkglibdir)"/mca_*.so "$root/mpi/lib"
rm -f "$root"/mpi/lib/mca_*_{ucx,uct,ofi,openib,psm,psm2,flux,romio*,ompio,avx}.so \
  "$root"/mpi/lib/mca_{atomic,fbtl,fcoll,fs,memheap,scoll,sharedfp,sshmem}_*.so
cp -rL "$(mpi_path pkgdatadir)" "$root/mpi/share"

ldd "$root"/programs/* "$root"/mpi/lib/*.so | awk '$2 == "=>" && $3 ~ /^\// { print $3 }' | sort -u |
  xargs cp -L -t "$root/lib"
libc=$(dirname "$(ldd build/stepwell | awk '$1 == "libc.so.6" { print $3 }')")
for name in libc.so.6 libm.so.6 libdl.so.2 libpthread.so.0 librt.so.1 libresolv.so.2 libutil.so.1; do
  rm -f "$root/lib/$name"
  cp -L "$libc/$name" "$root/glibc"
done
# Beside the programs, since stepwell looks for its modules beside what the kernel started.
cp -L "$(ldd build/stepwell | awk '/ld-linux/ { print $1 }')" "$root/programs/loader"
getconf GNU_LIBC_VERSION >"$root/glibc/version"

# Only the bundle's own programs get its libraries, which would otherwise displace PyTorch's.
cat >"$root/build/wrapper" <<'WRAPPER'
#!/bin/sh
root=$(cd "$(dirname "$0")/.." && pwd)
program=$root/programs/${0##*/}
export OPAL_PREFIX="$root/mpi" OPAL_PKGDATADIR="$root/mpi/share/openmpi"
export OMPI_MCA_mca_base_component_path="$root/mpi/lib" OMPI_MCA_plm=isolated
export HWLOC_PLUGINS_PATH="$root/none" PMIX_MCA_mca_base_component_path="$root/none"
export PMIX_MCA_pcompress_base_silence_warning=1
libraries=$root/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
if getconf GNU_LIBC_VERSION | cat "$root/glibc/version" - | sort -C -V; then
  LD_LIBRARY_PATH=$libraries exec "$program" "$@"
fi
exec "$root/programs/loader" --library-path "$root/glibc:$libraries" "$program" "$@"
WRAPPER
chmod +x "$root/build/wrapper"
for name in "${programs[@]}" mpirun; do ln -s wrapper "$root/build/$name"; done

tar -C "$work" --owner=0 --group=0 -czf "$file" stepwell-gpu
mebibytes=$(($(stat -c %s "$file") / 1048576))
echo "$file: $((mebibytes + 1)) MiB" >&2
if ((mebibytes >= 50)); then echo "that is over the limit of 50 MiB" >&2 && exit 1; fi
