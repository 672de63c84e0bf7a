"""What makes a function right: fresh state, random streams and the order of effects."""
