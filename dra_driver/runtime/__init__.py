"""What any long-running process needs: loops, a clock, state files, logs and HTTP."""
