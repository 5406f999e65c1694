"""The protocol between gateways and workers, with one folder for each version."""
