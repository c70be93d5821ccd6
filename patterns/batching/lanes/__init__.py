"""Repeated work whose iterations, or lanes, could all run at once."""
