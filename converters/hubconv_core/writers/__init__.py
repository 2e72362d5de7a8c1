"""The three steps of planning: candidates, assign and package.

A loader picks one of these writers for each target that it reads, or a subclass of its own.
"""
