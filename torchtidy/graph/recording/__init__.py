"""The graph of a recorded step, from what the observer and the recorder wrote down."""
