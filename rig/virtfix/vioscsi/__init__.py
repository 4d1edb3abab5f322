"""The vioscsi limits module as Python calls it, and the initiator that runs it in a guest."""
