name: hubconv
description: Convert a Hugging Face model to another weight format, and publish it

inputs:
  source:
    description: A repo ID, a Hub URL or a path in the workspace
  to:
    description: Targets such as fp8, w4a16, mlx:4bit, gguf:q4_k_m or gguf:ladder, separated by commas or on lines of their own
  for:
    description: The loader, such as vllm, mlx or ollama. The default follows from the source.
  output:
    description: A folder or file to write. Leave it out when publishing, to save disk space.
  revision:
    description: A branch, tag or commit of the source
  file:
    description: The weights file to take from the source
  component:
    description: The folder to take from the source
  family:
    description: A family's name, or the path of a family file
  onto:
    description: The base to merge a fine-tune onto
  lora:
    description: LoRAs to bake in, as SOURCE[:STRENGTH][:COMPONENT], one on each line
  skip-unmatched:
    description: true to skip the keys of a LoRA that match no weight
  fit:
    description: With gguf or mlx as a target, the largest size, such as 12GB or 4.5bpw. Commas or lines separate several.
  keep:
    description: Globs of tensors to leave as they are, one on each line
  exclude:
    description: Globs of tensors to leave out, one on each line
  tensor-type:
    description: GGUF types for some tensors, as GLOB=TYPE, one on each line
  arch:
    description: The GGUF architecture of an unknown denoiser
  imatrix:
    description: An importance matrix as a path or a Hub URL, auto to measure one, or none
  calibration:
    description: A file from `hubconv calibrate`, as a path or a Hub URL
  scale-search:
    description: false to scale each 4-bit or MLX group by its largest value
  group-size:
    description: How many weights share a scale in w4a16 and MLX (32, 64 or 128)
  weights-only:
    description: true to leave a text generator's activations in 16 bits
  max-shard-size:
    description: The largest shard, such as 2GB
  evaluate:
    description: true to run each output and the original, and give their KL and top-token agreement
  text:
    description: The text to run the model on, as a path or a Hub URL
  device:
    description: Where the model runs, such as cpu or cuda
  push:
    description: true to publish to a repo of yours
  pr:
    description: true to open a pull request
  repo:
    description: The repo to publish to
  private:
    description: true to make the repo private
  public:
    description: true to make the repo public, even if the source is private or gated
  gated:
    description: true to make the repo gated
  dry-run:
    description: true to report the plan and convert nothing
  overwrite:
    description: true to always do the work, and replace files that are in the way
  patience:
    description: How long to wait out an outage of the Hub, such as 90s or 2h. The default is 15m.
  threads:
    description: The number of workers
  max-scratch:
    description: The most disk space to use when publishing without an output, such as 5GB
  ray:
    description: The address of a Ray cluster to hand the shards to
  job:
    description: One entry of `hubconv batch --matrix`, as JSON. Other inputs override it.
  token:
    description: A Hub token, from a secret. Without it, HF_TOKEN or OIDC is used.
  cache:
    description: false to neither restore nor save the install and the compiled kernels

outputs:
  url:
    description: The repo or pull request of the first target
    value: ${{ steps.convert.outputs.url }}
  path:
    description: The local folder of the first target
    value: ${{ steps.convert.outputs.path }}
  size:
    description: The bytes of all converted weights
    value: ${{ steps.convert.outputs.size }}
  changed:
    description: false if there was nothing to do
    value: ${{ steps.convert.outputs.changed }}
  json:
    description: What `hubconv convert --json` prints
    value: ${{ steps.convert.outputs.json }}

runs:
  using: composite
  steps:
    # Unlike setup-python's, the Python that uv downloads runs in any container.
    - uses: astral-sh/setup-uv@20cfd1bf945f4377ade1205e4dbc17946fc9a30d # v10.0.1
      with:
        version: latest-known
        enable-cache: false
        ignore-empty-workdir: true
    - name: Name the caches
      id: caches
      shell: bash
      run: bash "$GITHUB_ACTION_PATH/cache-keys.sh"
      env:
        INPUT_TO: ${{ inputs.to }}
        INPUT_FOR: ${{ inputs.for }}
        INPUT_JOB: ${{ inputs.job }}
        INPUT_FIT: ${{ inputs.fit }}
        INPUT_IMATRIX: ${{ inputs.imatrix }}
        INPUT_EVALUATE: ${{ inputs.evaluate }}
        INPUT_RAY: ${{ inputs.ray }}
    - name: Cache the install
      if: inputs.cache != 'false'
      uses: actions/cache@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
      with:
        # The script gives the folder, since `runner.temp` is the host's path in a container job.
        path: |
          ${{ steps.caches.outputs.folder }}/hubconv
          ${{ steps.caches.outputs.folder }}/hubconv-python
        key: ${{ steps.caches.outputs.install }}
    - name: Cache the kernels
      if: inputs.cache != 'false'
      uses: actions/cache@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
      with:
        path: ${{ steps.caches.outputs.folder }}/hubconv-kernels
        key: ${{ steps.caches.outputs.kernels }}
        restore-keys: ${{ steps.caches.outputs.any-kernels }}
    - name: Install hubconv
      shell: bash
      run: bash "$GITHUB_ACTION_PATH/install.sh"
      env:
        # These decide whether torch or Ray is needed.
        INPUT_JOB: ${{ inputs.job }}
        INPUT_FIT: ${{ inputs.fit }}
        INPUT_IMATRIX: ${{ inputs.imatrix }}
        INPUT_EVALUATE: ${{ inputs.evaluate }}
        INPUT_RAY: ${{ inputs.ray }}
    - name: Convert
      id: convert
      shell: bash
      # -I keeps the workspace, which may hold a stranger's model code, off the import path.
      run: NUMBA_CACHE_DIR="$RUNNER_TEMP/hubconv-kernels" exec "$RUNNER_TEMP/hubconv/bin/python" -I -m hubconv.cli.action
      env:
        INPUT_SOURCE: ${{ inputs.source }}
        INPUT_TO: ${{ inputs.to }}
        INPUT_FOR: ${{ inputs.for }}
        INPUT_OUTPUT: ${{ inputs.output }}
        INPUT_REVISION: ${{ inputs.revision }}
        INPUT_FILE: ${{ inputs.file }}
        INPUT_COMPONENT: ${{ inputs.component }}
        INPUT_FAMILY: ${{ inputs.family }}
        INPUT_ONTO: ${{ inputs.onto }}
        INPUT_LORA: ${{ inputs.lora }}
        INPUT_SKIP_UNMATCHED: ${{ inputs.skip-unmatched }}
        INPUT_FIT: ${{ inputs.fit }}
        INPUT_KEEP: ${{ inputs.keep }}
        INPUT_EXCLUDE: ${{ inputs.exclude }}
        INPUT_TENSOR_TYPE: ${{ inputs.tensor-type }}
        INPUT_ARCH: ${{ inputs.arch }}
        INPUT_IMATRIX: ${{ inputs.imatrix }}
        INPUT_CALIBRATION: ${{ inputs.calibration }}
        INPUT_SCALE_SEARCH: ${{ inputs.scale-search }}
        INPUT_GROUP_SIZE: ${{ inputs.group-size }}
        INPUT_WEIGHTS_ONLY: ${{ inputs.weights-only }}
        INPUT_MAX_SHARD_SIZE: ${{ inputs.max-shard-size }}
        INPUT_EVALUATE: ${{ inputs.evaluate }}
        INPUT_TEXT: ${{ inputs.text }}
        INPUT_DEVICE: ${{ inputs.device }}
        INPUT_PUSH: ${{ inputs.push }}
        INPUT_PR: ${{ inputs.pr }}
        INPUT_REPO: ${{ inputs.repo }}
        INPUT_PRIVATE: ${{ inputs.private }}
        INPUT_PUBLIC: ${{ inputs.public }}
        INPUT_GATED: ${{ inputs.gated }}
        INPUT_DRY_RUN: ${{ inputs.dry-run }}
        INPUT_OVERWRITE: ${{ inputs.overwrite }}
        INPUT_PATIENCE: ${{ inputs.patience }}
        INPUT_THREADS: ${{ inputs.threads }}
        INPUT_MAX_SCRATCH: ${{ inputs.max-scratch }}
        INPUT_RAY: ${{ inputs.ray }}
        INPUT_JOB: ${{ inputs.job }}
        INPUT_TOKEN: ${{ inputs.token }}
