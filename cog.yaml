# The CPU image. For a GPU, see cog.gpu.yaml.
build:
  gpu: false
  python_version: "3.12"
  python_requirements: requirements.txt
  sdk_version: "0.23.1"
  run:
    # Cog would install the newest.
    - uv pip install --system --break-system-packages coglet==0.23.1
    # Or each cold boot would compile what it imports. Some packages hold files that cannot be.
    - python -c "import compileall, sys; [compileall.compile_dir(p, quiet=2, workers=0) for p in sys.path if p]"
environment:
  # `cog run` mounts this folder at /src, so what it downloads and converts outlasts the container.
  # Anywhere but in .cog, `--separate-weights` would take that for weights.
  - XDG_CACHE_HOME=/src/.cog/downloads
run: predict.py:Predictor
train: train.py:train
