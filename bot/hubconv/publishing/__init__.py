"""Puts outputs on the Hub: as a repo, or as a pull request."""
