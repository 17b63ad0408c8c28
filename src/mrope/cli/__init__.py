"""The `mrope` command: arguments and printing only, with a file for each subcommand.

A command imports torch and the like only when it runs, so that help comes at once.
"""
