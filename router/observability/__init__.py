"""Metrics, timings, traces and the dashboard."""
