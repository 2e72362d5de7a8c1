defaults:
  to: fp8
  push: true
  private: true

jobs:
  - source: HuggingFaceTB/SmolLM2-135M-Instruct
    to: [fp8, fp16]
  - source: google/flan-t5-small
    keep: ["*.wo"]
  - openai/whisper-base
