"""From a slow script to a patch that reruns have proven."""
