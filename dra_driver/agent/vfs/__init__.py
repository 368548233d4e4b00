"""The pools of VFs that a group's `vfs` asks for."""
