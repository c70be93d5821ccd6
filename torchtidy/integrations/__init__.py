"""Adapters for training frameworks and for profilers that the user already has."""
