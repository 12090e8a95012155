"""A family's file describes its models, and one decoder runs any. To add a model, see `catalog`."""
