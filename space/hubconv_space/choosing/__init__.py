"""From what a visitor has filled in to what the page offers them."""
