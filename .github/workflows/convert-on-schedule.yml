name: Follow a model

# Set the repository variable HUBCONV_SOURCE to turn this on. A run converts only if the result would differ
# from the published one; otherwise it reads headers and ends.
on:
  schedule:
    - cron: "17 4 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: follow

jobs:
  convert:
    name: Convert if changed
    if: vars.HUBCONV_SOURCE != ''
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: ./.github/actions/convert # zizmor: ignore[self-repository] actionlint rejects $/
        with:
          source: ${{ vars.HUBCONV_SOURCE }}
          to: ${{ vars.HUBCONV_TARGETS || 'fp8' }}
          push: true
          token: ${{ secrets.HF_TOKEN }}
