# The CPU image. For TensorRT-LLM on a GPU, see cog.gpu.yaml.
build:
  gpu: false
  python_version: "3.12"
  python_requirements: requirements.txt
  sdk_version: "0.23.1"
  run:
    # Cog drops coglet from the requirements, and would install the newest.
    - uv pip install --system --break-system-packages coglet==0.23.1
environment:
  # `cog run` mounts this folder at /src, so what it downloads and converts outlasts the container.
  - XDG_CACHE_HOME=/src/.cache
run: predict.py:Predictor
