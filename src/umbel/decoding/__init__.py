"""Decoding methods, and what they share. Knows no pages and no back end."""
