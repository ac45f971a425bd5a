"""Decisions: which weights form a unit, and how a budget is spent."""
