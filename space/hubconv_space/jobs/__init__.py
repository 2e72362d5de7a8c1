"""Jobs, which belong to the server: their queue, their processes and their results."""
