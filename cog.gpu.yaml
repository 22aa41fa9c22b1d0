# The GPU image:
#   cog push r8.im/YOUR-NAME/YOUR-MODEL -f cog.gpu.yaml --dockerfile Dockerfile.gpu
# With --dockerfile, Cog ignores build steps and `environment` here. Settings go in config.yaml.
build:
  gpu: true
  cuda: "13.1"  # only a label, which should match the base image
  python_version: "3.12"
  run:
    # Reached only without --dockerfile, when the image would have no engine.
    - 'echo "This project has its own Dockerfile. Give cog build or cog push --dockerfile." >&2; exit 1'
run: predict.py:Predictor
train: train.py:train
