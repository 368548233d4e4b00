"""What the node has, and how each device is doing."""
