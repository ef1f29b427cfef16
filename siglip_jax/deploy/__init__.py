"""What is built from a trained model: exports, servers, embedding indexes and drift checks."""
