name: Deploy the Space

# Set the repository variable HUBCONV_SPACE, as YOU/hubconv, to turn this on.
on:
  push:
    branches: [main]
    paths: [bot/**, converters/**, space/**]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: deploy-space

jobs:
  deploy:
    name: Upload
    if: vars.HUBCONV_SPACE != ''
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
        with:
          python-version: "3.11"
      - run: bash .github/actions/convert/install.sh
      - run: |
          "$RUNNER_TEMP/hubconv/bin/python" space/deploy.py "$SPACE"
        env:
          SPACE: ${{ vars.HUBCONV_SPACE }}
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
