name: gpu

on: workflow_dispatch

permissions:
  contents: read

jobs:
  cuda:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: make .venv/dev.installed
      - run: PATH="$PWD/.venv/bin:$PATH" bash benchmarks/gpu.sh
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: cuda-results
          path: out/
