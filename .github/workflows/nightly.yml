# The launcher is the project here, so the measured command is a launch by each commit's own cpulaunch.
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
      - run: pipx install .
      - run: |
          cpulaunch bench --plain -n 1 --against-ref "$(cat .passed 2>/dev/null)" \
            --setup 'pip install . onnxruntime huggingface_hub' --markdown "$GITHUB_STEP_SUMMARY" \
            --metric '([\d.]+) requests/s' --latency 'p95 ([\d.]+)' --max-regression 10 --json bench.json \
            -- cpulaunch -n 2 -- python benchmarks/models.py minilm-onnx --seconds 3
          python3 -c 'import json; print(json.load(open("bench.json"))["next_reference"])' > .passed
