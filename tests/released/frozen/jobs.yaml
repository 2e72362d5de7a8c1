version: 1
defaults:
  source: lab/small

jobs:
  - {to: [fp8, int8, nvfp4, mxfp8], output: outputs/transformers}
  - {to: fp16, max-shard-size: 30kB, output: outputs/shards}
  - {to: [gguf:q8_0, gguf:q4_0], output: outputs/llama-cpp}
  - {to: fp8, calibration: calibration.safetensors, output: outputs/modelopt}
  - {source: lab/small-dit, to: [fp8, int8-convrot, nvfp4, gguf], output: outputs/comfyui}
  - {source: lab/unknown, to: fp8-plain, output: outputs/one-file/blocks.safetensors}
  - {source: lab/unknown, to: png, output: outputs/png}
  - {source: lab/unknown, to: comfy, family: family.toml, output: outputs/family}
  - {source: ./small, to: fp8, keep: "*.mlp", output: outputs/local}
  - {to: fp8, push: true}
  - {source: ./small, to: gguf:q4_0, push: true}
