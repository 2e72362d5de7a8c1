"""Everything that talks to the Hub."""
