"""The page: its routes, templates and files."""
