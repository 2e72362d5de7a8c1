name: Convert a model

on:
  workflow_dispatch:
    inputs:
      source:
        description: Repo ID or URL
        required: true
      to:
        description: Targets, separated by commas
        default: fp8
      for:
        description: The loader, such as vllm. Leave it empty to follow the source.
      destination:
        description: Where the result goes
        type: choice
        options: [new repo, pull request, dry run]

permissions:
  contents: read

concurrency:
  group: convert-${{ inputs.source }}

jobs:
  convert:
    name: Convert
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: ./.github/actions/convert # zizmor: ignore[self-repository] actionlint rejects $/
        with:
          source: ${{ inputs.source }}
          to: ${{ inputs.to }}
          for: ${{ inputs.for }}
          push: ${{ inputs.destination == 'new repo' }}
          pr: ${{ inputs.destination == 'pull request' }}
          dry-run: ${{ inputs.destination == 'dry run' }}
          token: ${{ secrets.HF_TOKEN }}
