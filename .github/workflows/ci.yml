name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    container:
      image: debian:12
      # The tests start real sandboxes, which need user namespaces and overlay mounts.
      # An overlay cannot lie on the container's own overlay, so /tmp is a volume.
      options: --privileged --init --volume /tmp
    steps:
      - name: Install what the checkout and micromamba need
        run: apt-get update -q && apt-get install -y -q --no-install-recommends ca-certificates git
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: .ci/run
