"""The only caller of the user's model: batching, precision, CUDA graphs and pass counts."""
