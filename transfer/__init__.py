"""Moving pages between workers."""
