# Copy to .github/workflows/. Change the URL, --setup, the two patterns and the command.
name: Nightly benchmark
on: {schedule: [{cron: "17 3 * * *"}], workflow_dispatch: {}}
permissions: {contents: read}
jobs:
  bench:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with: {fetch-depth: 0}
      - uses: actions/cache@v6 # keeps the last commit that passed
        with: {path: .passed, key: "bench-${{ github.run_id }}", restore-keys: bench-}
      - run: pipx install 'git+URL-OF-CPULAUNCH'
      - run: |
          cpulaunch bench -n 2 --against-ref "$(cat .passed 2>/dev/null)" --setup 'pip install .' \
            --metric '([\d.]+) requests/s' --latency 'p95 ([\d.]+)' --max-regression 10 \
            --markdown "$GITHUB_STEP_SUMMARY" -- python work.py
          git rev-parse HEAD > .passed
