# shellcheck shell=bash
# What .ci/run and .ci/full share. They source it from the repository's root.

tools=${XDG_CACHE_HOME:-$HOME/.cache}/npu-agent-ci
export CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_DEBUG=false
# The tests mostly wait, so more run at once than there are cores.
export RUST_TEST_THREADS=4

step() {
  echo "== after ${SECONDS}s: $*"
  "$@"
}

# One job at a time can run beside the steps. Its output comes when it is joined.
job=
beside() {
  log=$(mktemp)
  "$@" >"$log" 2>&1 &
  job=$!
}
join_job() {
  local status=0
  [[ $job ]] || return 0
  wait "$job" || status=$?
  job=
  cat "$log"
  rm "$log"
  return "$status"
}
# After a failed step the job is left to finish, because killing it could leave a lab running.
trap join_job EXIT

from_debian() {
  local package missing=()
  for package; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  apt-get -qq update
  DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "${missing[@]}"
}

# from_conda FOLDER PACKAGE...
from_conda() {
  [[ -d $tools/$1/bin ]] || micromamba create -qy -p "$tools/$1" --override-channels -c conda-forge "${@:2}"
}

use_conda_rust() {
  local version
  version=$(rustc --version | cut -d' ' -f2)
  from_conda "rust-src-$version" "rust=$version" "rust-src=$version"
  PATH=$tools/rust-src-$version/bin:$PATH
}

ensure_rustfmt_and_clippy() {
  if ! cargo fmt --version >/dev/null 2>&1 || ! cargo clippy --version >/dev/null 2>&1; then
    use_conda_rust
  fi
}

# Later commands must say --workspace too: another choice of packages changes the features of
# dependencies, and builds them again.
build_tests() {
  cargo build --locked --workspace --tests --examples
  cargo build --locked --workspace --test cluster
}

cluster_tests() {
  cargo test --workspace --test cluster -- "$@"
}
