"""Splits, metrics, model comparison and tuning."""
