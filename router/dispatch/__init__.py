"""Which workers prefill and decode each request, and what happens when one fails."""
