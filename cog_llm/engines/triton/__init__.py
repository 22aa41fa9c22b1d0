"""What the engines that run inside Triton share."""
