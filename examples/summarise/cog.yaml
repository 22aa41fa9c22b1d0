# Enough for `cog-llm predict` and `serve --api cog` in this folder. To push it, put predict.py in
# a project from `cog-llm init`.
run: predict.py:Predictor
