"""The disk tier's files, and the threads that use them. docs/kv-store.md has the format."""
