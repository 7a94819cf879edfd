"""The ground floor: errors, settings, seeds, files, the wire format and hardware."""
