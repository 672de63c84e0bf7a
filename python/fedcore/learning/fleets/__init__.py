"""Training in simulated time, on devices that are slow, away or unreliable."""
