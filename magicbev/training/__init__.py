"""One accelerate loop, and a small task for each model."""
