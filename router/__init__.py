"""The API server: it tokenizes requests, routes them to workers, and detokenizes."""
