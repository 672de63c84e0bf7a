"""What makes a function fast. Each of these passes can be turned off."""
