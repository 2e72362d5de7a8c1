"""What every job has: its options, its sources, its plan and its results."""
