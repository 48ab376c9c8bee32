# What a hosted runner can do. The tests on a real cluster need cgroup v1: see .ci/run and .ci/full.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  readme:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --component clippy,rustfmt && rustup default 1.95
      - run: cargo run --release -- demo --for 10s
      - run: cargo test --workspace
      - run: cargo fmt --all --check
      - run: cargo clippy --locked --workspace --all-targets -- -D warnings
      - run: cargo clippy --locked --workspace --test cluster -- -D warnings
      - run: tests/packaging/install
      - run: helm lint --strict deploy/helm/npu-agent

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      matrix:
        platform: [linux/amd64, linux/arm64]
    steps:
      - uses: actions/checkout@v4
      - uses: docker/setup-qemu-action@v3
      - run: docker build --platform ${{ matrix.platform }} -f deploy/Containerfile -t npu-agent:ci .
      - run: docker run --rm --platform ${{ matrix.platform }} npu-agent:ci demo --for 10s

  classic-builder-and-old-base:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      # AlmaLinux 8 has glibc 2.28, and yum.
      - run: DOCKER_BUILDKIT=0 docker build --build-arg BASE_IMAGE=almalinux:8 -f deploy/Containerfile -t npu-agent:ci .
      - run: docker run --rm npu-agent:ci demo --for 10s
