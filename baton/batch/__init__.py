"""`baton run-batch`: OpenAI's batch files, answered offline."""
