"""What one rank does on its device: forward passes, graphs, sampling and masks."""
