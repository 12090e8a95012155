"""`disagg bench`: loads OpenAI-compatible servers in turn, and compares them."""
