"""What a release wrote and offered, kept so that every later version is held to it. See README.md here."""
