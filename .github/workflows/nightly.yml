name: Nightly benchmark

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  bench:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - name: Install, and fetch the model
        run: |
          pip install . onnxruntime huggingface_hub
          python benchmarks/models.py minilm-onnx --seconds 0

      - name: Restore the last result that passed
        uses: actions/cache/restore@v5
        with:
          path: results/bench.json
          key: nightly-bench-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: nightly-bench-

      - name: Benchmark
        run: |
          mkdir -p results
          compare=()
          if [ -f results/bench.json ]; then
            mv results/bench.json results/baseline.json
            compare=(--baseline results/baseline.json --max-regression 10)
          fi
          cpulaunch bench --ninstances 2 --metric '([\d.]+) requests/s' --latency 'p95 ([\d.]+)' \
            --json results/bench.json --svg results/bench.svg --markdown "$GITHUB_STEP_SUMMARY" "${compare[@]}" \
            -- python benchmarks/models.py minilm-onnx --seconds 3

      - name: Keep it as the next baseline
        uses: actions/cache/save@v5
        with:
          path: results/bench.json
          key: nightly-bench-${{ github.run_id }}-${{ github.run_attempt }}

      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: nightly-bench
          path: results/
