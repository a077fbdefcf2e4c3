# shellcheck shell=bash disable=SC2034
# Every package that the scripts install, and how. Source this from the project's root.

build_packages=(
  g++ cmake ninja-build pkg-config
  libopenmpi-dev openmpi-bin libboost1.81-dev libyaml-cpp-dev libfmt-dev libspdlog-dev libcli11-dev
  nlohmann-json3-dev libxxhash-dev libcurl4-openssl-dev libssl-dev libpugixml-dev zlib1g-dev
  libdeflate-dev libdnnl-dev libsimdjson-dev libisal-dev rapidjson-dev
)
demo_packages=(dataset-fashion-mnist)
test_packages=(
  ccache lld python3-venv libgtest-dev libgmock-dev libboost-context1.81-dev dataset-fashion-mnist
  iproute2 nftables jq strace faketime qemu-user
)
# Each of these brings a service of the same name. The tests run private copies instead.
service_packages=(munge slurmctld slurmd)
slurm_packages=("${service_packages[@]}" slurm-client)
# Debian's default clang, 14, cannot compile the views of GCC 12's library.
fuzz_packages=(clang-16 libclang-rt-16-dev)
lint_packages=(git python3-venv shellcheck libgtest-dev libgmock-dev)

say() { printf '%s\n' "$*" >&2; }

is_installed() {
  [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$1" 2>/dev/null) == installed ]]
}

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# A subshell, so that the trap is its own.
apt_install() (
  policy=/usr/sbin/policy-rc.d
  services=()
  for package in "${service_packages[@]}"; do
    if [[ " $* " == *" $package "* ]]; then services+=("$package"); fi
  done
  if ((${#services[@]})) && [[ ! -e $policy ]]; then
    trap 'as_root rm -f "$policy"' EXIT
    printf '#!/bin/sh\nexit 101\n' | as_root tee "$policy" >/dev/null
    as_root chmod +x "$policy"
  fi
  as_root apt-get update -qq || say "apt-get update failed; trying with the lists that are here"
  as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends -o DPkg::Lock::Timeout=300 "$@" >&2 || exit
  if ((${#services[@]})) && [[ -d /run/systemd/system ]]; then
    as_root systemctl disable --now "${services[@]}"
  fi
)

# Installs those of the named Debian packages that are missing. Fails, and says why, if it cannot.
install_packages() {
  local package missing=()
  if ! command -v dpkg-query >/dev/null; then
    say "This is not Debian, so install the equivalents of these yourself: $*"
    return 1
  fi
  for package in "$@"; do
    is_installed "$package" || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)) && ! { command -v sudo >/dev/null && sudo true; }; then
    say "Packages are missing. As root, run: apt-get install ${missing[*]}"
    return 1
  fi
  say "Installing ${missing[*]}"
  apt_install "${missing[@]}"
}

# Makes .venv hold what a requirements file pins.
install_python_packages() {
  local stamp=.venv/installed-${1//\//-}
  if [[ ! -x .venv/bin/pip ]]; then python3 -m venv .venv; fi
  if ! cmp -s "$1" "$stamp"; then
    say "Installing $1 into .venv"
    .venv/bin/python -m pip install --quiet --disable-pip-version-check --requirement "$1"
    cp "$1" "$stamp"
  fi
}

# install_apart NAME [PIP_OPTION...]: puts requirements/NAME.txt into .tools/NAME, out of .venv's way.
install_apart() {
  local pin=requirements/$1.txt folder=.tools/$1
  shift
  if cmp -s "$pin" "$folder/installed"; then return; fi
  rm -rf "$folder"
  .venv/bin/python -m pip install --quiet --disable-pip-version-check --target "$folder" \
    --requirement "$pin" "$@"
  cp "$pin" "$folder/installed"
}

conda_client() {
  local client
  for client in "${MAMBA_EXE:-}" micromamba ~/.local/bin/micromamba mamba "${CONDA_EXE:-}" conda; do
    if type -P "$client"; then return; fi
  done
  return 1
}

# install_conda_packages FOLDER PACKAGE...: makes FOLDER an environment with these from conda-forge.
install_conda_packages() {
  local folder=$1
  shift
  # An environment holds its own path, so one that was moved is made again.
  if printf '%s\n' "$folder" "$@" | cmp -s - "$folder/installed"; then return; fi
  say "Installing $* from conda-forge into $folder"
  rm -rf "$folder"
  "$(conda_client)" create --yes --quiet --prefix "$folder" \
    --override-channels --channel conda-forge "$@" >&2
  printf '%s\n' "$folder" "$@" >"$folder/installed"
}

# The S3 tests use MinIO if it is at .tools/minio/bin/minio, and otherwise moto.
install_s3_server() {
  if [[ -x .tools/minio/bin/minio ]]; then return; fi
  if conda_client >/dev/null; then
    install_conda_packages "$PWD/.tools/minio" minio-server
    return
  fi
  say "There is no micromamba, mamba or conda to install MinIO, so moto from PyPI stands in for it."
  install_python_packages requirements/moto.txt
}

# One job a core, but no more than one for each 1.5 GiB of free memory, a container's limit included.
parallel_jobs() {
  local cores free_kib limit jobs
  cores=$(env -u OMP_NUM_THREADS nproc)
  free_kib=$(awk '/^MemAvailable:/ { print $2 }' /proc/meminfo)
  limit=$(cat /sys/fs/cgroup/memory.max 2>/dev/null || true)
  if [[ $limit =~ ^[0-9]+$ ]] && ((limit / 1024 < free_kib)); then free_kib=$((limit / 1024)); fi
  jobs=$((free_kib / (1536 * 1024)))
  echo $((jobs < 1 ? 1 : jobs < cores ? jobs : cores))
}
