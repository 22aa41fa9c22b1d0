"""From settings to a running model: choosing the engine, preparing the weights, starting."""
