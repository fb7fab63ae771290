"""What every other layer stands on: errors, settings, storage, devices and signals."""
