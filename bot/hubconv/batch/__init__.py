"""Many conversions from one jobs file."""
