"""What one client computes with a TensorFlow model, batch by batch."""
