"""Real servers at a GPU's pace. The device is simulated, and every cost of the host is real."""
