"""The utilities that every other layer uses: errors, settings, storage, devices and signals."""
