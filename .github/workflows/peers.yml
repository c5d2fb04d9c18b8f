name: Real servers, libraries and launchers

on:
  schedule:
    - cron: "43 4 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  peers:
    runs-on: ubuntu-24.04 # The tests pass mpirun options of Open MPI 4.
    timeout-minutes: 90
    env:
      PIP_NO_CACHE_DIR: 1 # torch brings gigabytes of CUDA libraries, and the disk is small.
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11" # the one for which tests/peers/requirements.txt is pinned
      - name: Install micromamba, with which .ci/run gets the other Pythons and llama-server
        uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - name: Allow user namespaces, in which tests mount files
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: THOROUGH=1 .ci/run peers
