"""Findings and outcomes as text, JSON and diffs."""
