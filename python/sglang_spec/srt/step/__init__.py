"""What both roles build a forward pass from, and how they time one."""
