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
    env:
      TRIAL_SECONDS: 3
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

      - name: Restore the commit that it measured
        uses: actions/cache/restore@v5
        with:
          path: results/commit
          key: nightly-bench-commit-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: nightly-bench-commit-
      - id: passed
        run: echo "commit=$(cat results/commit 2>/dev/null || echo "$GITHUB_SHA")" >>"$GITHUB_OUTPUT"
      - id: old
        uses: actions/checkout@v7
        with:
          ref: ${{ steps.passed.outputs.commit }}
          path: old

      # benchmarks/gate.py finds the next two steps by their names, and runs them.
      - name: Compare with earlier nights
        run: |
          mkdir -p results
          compare=()
          if [ -f results/bench.json ]; then
            mv results/bench.json results/baseline.json
            compare=(--baseline results/baseline.json --max-regression 10)
          fi
          cpulaunch bench --ninstances 2 --metric '([\d.]+) requests/s' --latency 'p95 ([\d.]+)' \
            --json results/bench.json --svg results/bench.svg --markdown "$GITHUB_STEP_SUMMARY" "${compare[@]}" \
            -- python benchmarks/models.py minilm-onnx --seconds "$TRIAL_SECONDS"

      - name: Compare with the old version
        if: ${{ !cancelled() && steps.old.outcome == 'success' }}
        run: |
          mkdir -p results
          cpulaunch bench --ninstances 2 --metric '([\d.]+) requests/s' --latency 'p95 ([\d.]+)' \
            --json results/against.json --svg results/against.svg --markdown "$GITHUB_STEP_SUMMARY" \
            --against "python old/benchmarks/models.py minilm-onnx --seconds $TRIAL_SECONDS" --max-regression 10 \
            -- python benchmarks/models.py minilm-onnx --seconds "$TRIAL_SECONDS"

      - name: Keep it as the next baseline
        uses: actions/cache/save@v5
        with:
          path: results/bench.json
          key: nightly-bench-${{ github.run_id }}-${{ github.run_attempt }}

      - run: echo "$GITHUB_SHA" >results/commit
      - name: Keep its commit as the next old version
        uses: actions/cache/save@v5
        with:
          path: results/commit
          key: nightly-bench-commit-${{ github.run_id }}-${{ github.run_attempt }}

      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: nightly-bench
          path: results/
