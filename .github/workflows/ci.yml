name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    # The tests make namespaces, cgroups and containers, and install Debian's packages.
    container:
      image: rust:1.95-bookworm
      options: --privileged
      # containerd cannot stack overlays on the container's own.
      volumes: ["/mnt/scratch:/tmp"]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          # The upgrade tests build the last release from the history.
          fetch-depth: 0
      - run: rustup component add clippy rustfmt
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run
