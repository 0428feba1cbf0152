"""What loads the plugin into a launch: its flags, its refusals and its patches."""
