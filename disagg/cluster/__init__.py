"""Ray and the machines: where each rank runs, and how its process is started and ended."""
