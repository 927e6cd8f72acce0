"""Errors, settings, timestamps, the file system, redaction and progress output."""
