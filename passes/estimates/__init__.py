"""Bytes and seconds, predicted from graphs."""
