"""The `mrope` command: arguments and printing only."""
