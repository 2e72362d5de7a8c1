"""From a list of files to the model that they hold."""
