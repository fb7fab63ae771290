"""The code that the experiments share. Nothing here is a command."""
