# Copy to .github/workflows/. Change the URL, --setup, --metric, --latency and the command.
# For a server, write --listen, --request and --bodies in place of --metric and --latency.
name: Nightly benchmark
on:
  schedule: [{cron: "17 3 * * *"}]
  workflow_dispatch:
    inputs:
      accept: {description: "Accept the loss: make this commit the reference", type: boolean}
permissions: {contents: read}
jobs:
  bench:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with: {fetch-depth: 0}
      - uses: actions/cache@v6 # keeps the reference, which is the commit to compare with
        with: {path: .passed, key: "bench-${{ github.run_id }}", restore-keys: bench-}
      - if: inputs.accept
        run: rm -f .passed
      - run: pipx install 'git+URL-OF-CPULAUNCH'
      - run: |
          cpulaunch bench -n 2 --against-ref "$(cat .passed 2>/dev/null)" --setup 'pip install .' \
            --metric '([\d.]+) requests/s' --latency 'p95 ([\d.]+)' --max-regression 10 \
            --json bench.json --markdown "$GITHUB_STEP_SUMMARY" -- python work.py
          # The reference moves only to a commit that is no slower, so that small losses cannot go unnoticed.
          python3 -c 'import json; print(json.load(open("bench.json"))["next_reference"])' > .passed
