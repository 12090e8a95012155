"""The disk tier's decisions. `workers/disk/` has the threads and files that carry them out.

A rank's disk threads touch only the *staging extents* of its host arena, and ordinary copies move
blocks between those and the device. So a hung mount holds up no step, and keeps no device page.
"""
