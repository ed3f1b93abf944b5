"""Structures, models and data sources: their definitions, and how they are stored."""
