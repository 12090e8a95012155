"""Models. A family's file describes a checkpoint, and one decoder runs any description."""
