"""What is built from a trained model: embedding indexes."""
