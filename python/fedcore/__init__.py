"""TensorFlow Federated's programming model on a Rust core."""
