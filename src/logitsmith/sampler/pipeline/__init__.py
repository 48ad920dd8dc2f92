"""The phases of one step: lay out the rows, collect the edits, run the dense processors and the kernel, commit."""
