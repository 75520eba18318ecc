"""Pure functions from predictions, labels and images to figures."""
