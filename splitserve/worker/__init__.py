"""What surrounds an engine, whatever its role."""
