"""Runs two versions of a script in turns: which is faster, and are the numbers the same?"""
