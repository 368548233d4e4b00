"""What the agent and the controller both need as long-running processes."""
