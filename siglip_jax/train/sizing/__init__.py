"""What a step costs in arithmetic, memory and communication."""
