"""What the Linux host has, and how it is doing."""
