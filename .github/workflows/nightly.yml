# The launcher is the project here, so the measured command is a launch by each commit's own cpulaunch.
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
      - run: pipx install .
      - run: |
          cpulaunch bench --plain -n 1 --against-ref "$(cat .passed 2>/dev/null)" \
            --setup 'pip install . onnxruntime huggingface_hub' --markdown "$GITHUB_STEP_SUMMARY" \
            --metric '([\d.]+) requests/s' --latency 'p95 ([\d.]+)' --max-regression 10 \
            -- cpulaunch -n 2 -- python benchmarks/models.py minilm-onnx --seconds 3
          git rev-parse HEAD > .passed
