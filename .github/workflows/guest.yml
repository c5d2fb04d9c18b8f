name: Emulated 2-socket machine

on:
  schedule:
    - cron: "29 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  guest:
    runs-on: ubuntu-latest
    # The guest boots Debian 12's kernel on the host's files. QEMU emulates the CPUs, so it needs no KVM or privilege.
    container:
      image: debian:12
      options: --init
    timeout-minutes: 180
    env:
      PIP_NO_CACHE_DIR: 1 # torch brings gigabytes of CUDA libraries, and the disk is small.
    steps:
      - name: Install what the image lacks and .ci/run takes for granted
        run: apt-get update && apt-get install --yes --no-install-recommends ca-certificates git python3
      - uses: actions/checkout@v7
      - name: Install micromamba, with which .ci/run gets llama-server
        uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - run: THOROUGH=1 .ci/run guest
