"""Workers and servers on a GPU, with random weights in real shapes, against that GPU's limits."""
