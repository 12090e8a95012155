"""A worker as several ranks. Rank 0 decides, and every rank carries out the same commands."""
