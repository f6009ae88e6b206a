"""Models that exist only as a module in memory. Importing any of these imports PyTorch."""
