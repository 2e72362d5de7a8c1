"""Sends files to the Hub ahead of the commit that names them."""
