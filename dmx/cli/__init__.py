"""The command line and the REPL. They use only the public API."""
