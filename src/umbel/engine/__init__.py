"""Branches, pages and the step loop. Knows no text, no method and no back end."""
