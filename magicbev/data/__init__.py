"""Where scenes come from and go to: nuScenes-format datasets, and the simulator."""
