"""What a person types or imports: the commands, the launcher, and the tools beside serving."""
