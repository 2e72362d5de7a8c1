name: Convert a jobs file

on:
  workflow_dispatch:
    inputs:
      jobs-file:
        description: Path of the jobs file
        default: docs/jobs.yaml

permissions:
  contents: read

concurrency:
  group: matrix-${{ inputs.jobs-file }}

jobs:
  list:
    name: List the jobs
    runs-on: ubuntu-latest
    outputs:
      matrix: ${{ steps.list.outputs.matrix }}
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
        with:
          python-version: "3.11"
      - run: bash .github/actions/convert/install.sh
      - id: list
        run: |
          matrix=$("$RUNNER_TEMP/hubconv/bin/hubconv" batch --matrix -- "$JOBS_FILE")
          echo "matrix=$matrix" >>"$GITHUB_OUTPUT"
        env:
          JOBS_FILE: ${{ inputs.jobs-file }}

  convert:
    name: ${{ matrix.source }} to ${{ join(matrix.to, ', ') }}
    needs: list
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      max-parallel: 4
      matrix: ${{ fromJSON(needs.list.outputs.matrix) }}
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: ./.github/actions/convert # zizmor: ignore[self-repository] actionlint rejects $/
        with:
          job: ${{ toJSON(matrix) }}
          token: ${{ secrets.HF_TOKEN }}
